# From the repository's root: docker build --file launch/Dockerfile --tag REGISTRY/echo-pretrain .
# This recipe has not been built by the project. The wheels of torch and DALI bring their own CUDA 13.
FROM python:3.11-slim-bookworm

# DeepSpeed and Triton compile small extensions on first use.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ libibverbs1 ibverbs-providers \
    && rm -rf /var/lib/apt/lists/*

# Only the source, so that no data set, private folder or run gets into the image.
WORKDIR /opt/echo-pretrain
COPY pyproject.toml setup.py constraints.txt README.md ./
COPY requirements requirements
COPY configs configs
COPY shards shards
COPY echo_pretrain echo_pretrain
RUN pip install --no-cache-dir --constraint constraints.txt '.[dali]'

# `video` makes the NVIDIA runtime provide NVDEC.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility,video PYTHONUNBUFFERED=1
WORKDIR /tmp
CMD ["echo-pretrain", "doctor"]
