"""Fast operators with their PyTorch references. `backend` chooses between the two."""
