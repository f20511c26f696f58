# Two vLLM servers, on GPUs 0 and 1, and their sidecar: docker compose -f compose.vllm.yaml up --build --wait
name: kvroute
include: [common.yaml]

x-vllm: &vllm
  image: ${VLLM_IMAGE:-vllm/vllm-openai:v0.32.0}
  entrypoint: [vllm, serve]
  command:
    - ${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
    - --host=0.0.0.0
    - --port=8000
    - --enable-prefix-caching
    - --enable-prompt-tokens-details
    # By default vLLM aborts its running requests as soon as it is told to stop.
    - --shutdown-timeout=600
    - --kv-events-config
    - '{"enable_kv_cache_events":true,"publisher":"zmq","endpoint":"tcp://*:5557","replay_endpoint":"tcp://*:5657"}'
  environment:
    HF_TOKEN:
  restart: unless-stopped
  stop_grace_period: ${STOP_GRACE_PERIOD:-610s}
  shm_size: 8gb
  logging: {driver: json-file, options: {max-size: 20m}}
  # Not the volume `models`: this image runs as root, and the sidecar could not write beside its files.
  volumes: ["vllm-cache:/root/.cache"]

services:
  router:
    extends: {file: templates.yaml, service: router}
    depends_on: [nats, sidecar]

  sidecar:
    extends: {file: templates.yaml, service: light-worker}
    command:
      - worker
      - --engine=vllm
      - --engine-url=http://vllm-0:8000
      - --engine-url=http://vllm-1:8000
    depends_on: [nats, vllm-0, vllm-1]

  vllm-0:
    <<: *vllm
    deploy: {resources: {reservations: {devices: [{driver: nvidia, device_ids: ["0"], capabilities: [gpu]}]}}}

  vllm-1:
    <<: *vllm
    deploy: {resources: {reservations: {devices: [{driver: nvidia, device_ids: ["1"], capabilities: [gpu]}]}}}

volumes:
  vllm-cache:
