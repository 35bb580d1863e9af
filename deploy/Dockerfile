# The CUDA libraries come with the torch and vLLM wheels; the host brings only its driver.
FROM python:3.11-slim-bookworm

# Triton and torch.compile build kernels at run time, with g++ and this Python's headers. NCCL reaches InfiniBand and
# RoCE through libibverbs. KubeRay's probes call wget. bubblewrap makes the sandboxes.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends bubblewrap g++ ibverbs-providers libibverbs1 libnuma1 wget \
    && rm -rf /var/lib/apt/lists/*

ARG EXTRAS=vllm,vision,s3
RUN --mount=type=bind,target=/source \
    pip install --no-cache-dir --constraint /source/requirements/constraints.txt "/source[$EXTRAS]"
COPY --chmod=755 deploy/train.sh /usr/local/bin/baton-train
COPY --chmod=755 deploy/keys.sh /usr/local/bin/baton-keys
# `utility` brings nvidia-smi, with which Baton notices a driver that is too old.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
# GKE mounts the driver here, and leaves it to the image to look there.
ENV PATH=$PATH:/usr/local/nvidia/bin
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64

RUN useradd --create-home --uid 1000 baton \
    && install -d -o baton /home/baton/.cache /home/baton/keys /home/baton/runs /home/baton/sandboxes /home/baton/sockets
USER 1000
WORKDIR /home/baton
ENTRYPOINT ["baton"]
