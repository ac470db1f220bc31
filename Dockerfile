# docs/serving.md says how to build and run this.
ARG BASE=python:3.11-slim-bookworm

FROM ${BASE} AS build
# "cuda", for NVIDIA GPUs.
ARG EXTRA=""
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ \
    && rm -rf /var/lib/apt/lists/*
WORKDIR /source
COPY pyproject.toml CMakeLists.txt README.md LICENSE ./
COPY native native
COPY src src
RUN python3 -m venv /opt/crosslane \
    && /opt/crosslane/bin/pip install --no-cache-dir ".${EXTRA:+[$EXTRA]}"

FROM ${BASE}
ARG EXTRA=""
# Triton compiles its launchers at run time. The base image has Python's headers.
RUN if [ -n "$EXTRA" ]; then \
        apt-get update \
        && apt-get install --yes --no-install-recommends gcc libc6-dev \
        && rm -rf /var/lib/apt/lists/*; \
    fi \
    && useradd --uid 1000 --create-home crosslane \
    && install --directory --owner crosslane --group crosslane /data
COPY --from=build /opt/crosslane /opt/crosslane

# Models lie where TEI's image has them, so that its volume can be reused.
ENV PATH=/opt/crosslane/bin:$PATH \
    HUGGINGFACE_HUB_CACHE=/data \
    XDG_CACHE_HOME=/data/.cache \
    TRITON_CACHE_DIR=/data/.cache/triton \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
# A number, so that Kubernetes can tell that it is not root.
USER 1000
VOLUME /data
EXPOSE 3000

# The first start downloads the models. http.client ignores any proxy in the environment.
HEALTHCHECK --interval=15s --timeout=5s --start-period=10m \
    CMD ["python3", "-c", "import http.client as h, os, sys; c = h.HTTPConnection('127.0.0.1', int(os.getenv('PORT') or 3000)); c.request('GET', '/health'); sys.exit(c.getresponse().status != 200)"]
# A flag and not HOSTNAME, which some runtimes overwrite.
ENTRYPOINT ["crosslane", "serve", "--host", "0.0.0.0"]
