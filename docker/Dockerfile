# Runs the tests and the benchmark on a GPU. From the repository's root:
#
#     docker build -f docker/Dockerfile -t gpucoco . && docker run --rm --gpus all gpucoco
#
# The devel image brings the C++ compiler and compute-sanitizer.
FROM nvidia/cuda:13.0.1-devel-ubuntu24.04

RUN apt-get update \
    && apt-get install -y --no-install-recommends python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/*
RUN python3 -m venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH

WORKDIR /gpucoco
COPY . .
RUN pip install --no-cache-dir torchvision lightning ".[cuda13,torch,test,bench]"

CMD ["sh", "-c", "pytest --require-gpu && python -m bench"]
