# A router and two CPU workers: docker compose up --build --wait
name: kvroute
include: [common.yaml]

services:
  router:
    extends: {file: templates.yaml, service: router}
    # Services stop in reverse order, so the router drains while its workers still run.
    depends_on: [nats, worker]

  worker:
    extends: {file: templates.yaml, service: cpu-worker}
    depends_on: [nats]
    deploy: {replicas: "${WORKERS:-2}"}
