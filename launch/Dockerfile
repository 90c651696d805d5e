# docker build -f launch/Dockerfile -t upcast .
# docker run --gpus all --shm-size 8g --stop-timeout 300 -v "$PWD:/data" upcast train job.yaml
#
# The CUDA libraries and nvcc come from NVIDIA's wheels, and the driver from the host. For a CPU image, pass
# --build-arg CUDA=none.
FROM debian:12-slim

RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates openssh-client procps

ARG CUDA=13
# Of these, .dockerignore lets only the sources through.
COPY CMakeLists.txt environment.yml /opt/upcast/
COPY cmake /opt/upcast/cmake
COPY dist /opt/upcast/dist
COPY kernels /opt/upcast/kernels
COPY launch /opt/upcast/launch
COPY src /opt/upcast/src
RUN PIP_NO_CACHE_DIR=1 /opt/upcast/launch/setup --minimal --cuda "$CUDA" && rm -rf /var/lib/apt/lists/*

ENV PATH=/opt/upcast/build:$PATH HF_HOME=/data/.cache/huggingface UPCAST_CACHE=/data/.cache/upcast
WORKDIR /data
ENTRYPOINT ["/opt/upcast/launch/cluster"]
