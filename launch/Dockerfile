# What `tools/env --gpu` installs, with NVIDIA's apex, on a CUDA image.
#   docker build -f launch/Dockerfile -t polygrpo .
#   enroot import -o polygrpo.sqsh dockerd://polygrpo            (for Pyxis)
#   apptainer build polygrpo.sif docker-daemon://polygrpo:latest
# The base needs nvcc, with which SGLang compiles kernels as it starts. apex wants it to be torch's CUDA, 13.2.
ARG BASE=nvidia/cuda:13.2.0-devel-ubuntu24.04
FROM ${BASE}

# Without InfiniBand's libraries NCCL would go over TCP between nodes.
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ git python3 python3-venv libnuma1 rdma-core ibverbs-providers \
    && rm -rf /var/lib/apt/lists/*

# A job's user can read neither root's home nor write bytecode.
ENV UV_PYTHON_INSTALL_DIR=/opt/python UV_COMPILE_BYTECODE=1
COPY . /opt/polygrpo
WORKDIR /opt/polygrpo
RUN tools/env --gpu true && rm -rf /root/.cache
ENV PATH=/opt/polygrpo/.venv/bin:$PATH

# `apex` on PyPI is another project.
ARG APEX=master
RUN APEX_CPP_EXT=1 APEX_CUDA_EXT=1 TORCH_CUDA_ARCH_LIST="8.0 8.9 9.0 10.0" .venv-uv/bin/uv pip install \
        --no-cache --python .venv --no-build-isolation --no-deps "git+https://github.com/NVIDIA/apex@${APEX}" \
    && python -c "import torch, fused_weight_gradient_mlp_cuda"
