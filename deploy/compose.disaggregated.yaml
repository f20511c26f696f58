# Prefill and decoding on separate CPU workers: docker compose -f compose.disaggregated.yaml up --build --wait
name: kvroute
include: [common.yaml]

services:
  router:
    extends: {file: templates.yaml, service: router}
    depends_on: [nats, prefill, decode]

  prefill:
    extends: {file: templates.yaml, service: cpu-worker}
    image: ${CPU_WORKER_IMAGE:-kvroute-worker-prefill}
    command: [worker, --disaggregation-mode, prefill]
    depends_on: [nats]
    environment:
      ADVERTISE_OWN_ADDRESS: 1

  decode:
    extends: {file: templates.yaml, service: cpu-worker}
    command: [worker, --disaggregation-mode, decode]
    depends_on: [nats]
    deploy: {replicas: "${WORKERS:-2}"}
