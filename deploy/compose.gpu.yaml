# One worker on each of the first WORKERS NVIDIA GPUs: WORKERS=2 docker compose -f compose.gpu.yaml up --build --wait
name: kvroute
include: [common.yaml]

services:
  router:
    extends: {file: templates.yaml, service: router}
    depends_on: [nats, worker]

  # One container, since replicas would all be given the same GPUs.
  worker:
    extends: {file: templates.yaml, service: torch-worker}
    depends_on: [nats]
    environment:
      KVROUTE_NUM_WORKERS: ${WORKERS:-1}
      # Without a driver it must fail, and not serve on the CPU.
      KVROUTE_DEVICES: ${DEVICES:-cuda}
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]
