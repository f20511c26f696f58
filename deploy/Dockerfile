# From the repository's root: docker build -f deploy/Dockerfile --target router -t kvroute-router .
ARG PYTHON_IMAGE=python:3.11-slim

FROM ${PYTHON_IMAGE} AS build
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
WORKDIR /src
RUN python -m venv /opt/venv
COPY constraints.txt ./
# The dependencies are installed before the source is copied, so that an edit does not install them again.
COPY deploy/dependencies.py ./

FROM build AS build-worker
# Empty takes pip's usual torch, which on Linux brings CUDA with it.
ARG TORCH_INDEX_URL=""
RUN /opt/venv/bin/pip install ${TORCH_INDEX_URL:+--index-url "$TORCH_INDEX_URL"} "$(grep '^torch==' constraints.txt)"
COPY pyproject.toml ./
RUN python dependencies.py torch >requirements.txt \
    && /opt/venv/bin/pip install -c constraints.txt -r requirements.txt
COPY . ./
RUN /opt/venv/bin/pip install --no-deps .

FROM build AS build-router
# Such as otel,grpc.
ARG EXTRAS=""
COPY pyproject.toml ./
# Only transformers holds tokenizers below the faster 1.x, and this image has no transformers.
RUN python dependencies.py "$EXTRAS" >requirements.txt \
    && grep -v '^tokenizers==' constraints.txt >router-constraints.txt \
    && /opt/venv/bin/pip install -c router-constraints.txt -r requirements.txt 'tokenizers>=1,<2'
COPY . ./
RUN /opt/venv/bin/pip install --no-deps .

FROM ${PYTHON_IMAGE} AS runtime
# A new volume takes the owner of the folder that it is first mounted on.
RUN groupadd --gid 10001 kvroute \
    && useradd --uid 10001 --gid 10001 --create-home kvroute \
    && install -d -o 10001 -g 10001 -m 750 /models /usage /secrets/bus /secrets/keys /secrets/metrics /secrets/grafana
COPY --chmod=755 deploy/image/ /usr/local/bin/
ENV HF_HOME=/models \
    KVROUTE_HTTP_HOST=:: \
    KVROUTE_HTTP_PORT=8000 \
    KVROUTE_WORKER_METRICS_HOST=:: \
    KVROUTE_WORKER_METRICS_PORT=9400
USER 10001:10001
ENTRYPOINT ["kvroute"]

FROM runtime AS worker
# Triton calls a C compiler. What it and torch compile is kept beside the models, for the next start.
USER root
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*
USER 10001:10001
ENV XDG_CACHE_HOME=/models/cache
# GKE mounts NVIDIA's driver here, and does not tell the loader.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
COPY --from=build-worker /opt/venv /opt/venv
EXPOSE 9400
# The start period covers a model's download.
HEALTHCHECK --interval=5s --timeout=5s --start-period=30m CMD ["healthcheck", "127.0.0.1:9400"]
CMD ["worker"]

# No torch. It also runs mock workers, sidecars and the load test.
FROM runtime AS router
COPY --from=build-router /opt/venv /opt/venv
EXPOSE 8000
# Healthy means that a request could be served, so this waits for a worker too.
HEALTHCHECK --interval=5s --timeout=5s --start-period=30m CMD ["healthcheck", "127.0.0.1:8000"]
CMD ["router"]
