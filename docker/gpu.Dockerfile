# Any image that has PyTorch, with stepwatch added.
ARG TRAINING_IMAGE=pytorch/pytorch:2.8.0-cuda12.8-cudnn9-runtime
FROM ${TRAINING_IMAGE}

# Some of these images keep PyTorch in the system's Python, which pip otherwise refuses to add to.
ENV PIP_BREAK_SYSTEM_PACKAGES=1
USER root
WORKDIR /src
COPY pyproject.toml README.md LICENSE ./
COPY monitor monitor
COPY dashboard dashboard
RUN python -m pip install --no-cache-dir .

USER 1000
WORKDIR /work
CMD ["stepwatch", "demo", "--no-dashboard"]
