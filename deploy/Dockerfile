# The CUDA libraries come with the torch and vLLM wheels; the host brings only its driver.
FROM python:3.11-slim-bookworm

# Triton and torch.compile build kernels at run time.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ \
    && rm -rf /var/lib/apt/lists/*

RUN --mount=type=bind,target=/source \
    pip install --no-cache-dir --constraint /source/requirements/constraints.txt "/source[vllm,vision]"

RUN useradd --create-home baton \
    && install -d -o baton /home/baton/.cache /home/baton/runs
USER baton
WORKDIR /home/baton
ENTRYPOINT ["baton"]
