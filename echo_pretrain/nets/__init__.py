"""Plain networks. They know nothing of DeepSpeed, configs or files."""
