# One image for the head and for every worker. Build it from the repository's root:
#   docker build --file cluster/Dockerfile --tag REGISTRY/raygpt:0.1.0 .
# torch brings its own CUDA libraries, so the host needs only the driver.
FROM python:3.14-slim-bookworm

# g++ is for torch.compile, wget for KubeRay's probes, and the rest for Ray's cluster launcher.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ wget rsync openssh-client procps \
    && rm -rf /var/lib/apt/lists/*

COPY requirements.txt /src/
RUN pip install --no-cache-dir --requirement /src/requirements.txt boto3
COPY pyproject.toml README.md /src/
COPY llm /src/llm
COPY jobs /src/jobs
COPY serve /src/serve
RUN pip install --no-cache-dir --no-deps /src && rm -rf /src

ENV RAY_USAGE_STATS_ENABLED=0 NVIDIA_DRIVER_CAPABILITIES=compute,utility
RUN useradd --create-home --uid 1000 ray
USER ray
WORKDIR /home/ray
