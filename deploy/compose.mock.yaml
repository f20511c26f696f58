# Mock workers and one load test, with no torch and no model: docker compose -f compose.mock.yaml up --build
name: kvroute
include: [common.yaml]

services:
  router:
    extends: {file: templates.yaml, service: router}
    depends_on: [nats, worker]

  worker:
    extends: {file: templates.yaml, service: light-worker}
    command: [worker, builtin, --engine, mock]
    depends_on: [nats]
    deploy: {replicas: "${WORKERS:-4}"}

  loadtest:
    extends: {file: templates.yaml, service: tool}
    image: ${ROUTER_IMAGE:-kvroute-loadtest}
    command: [loadtest, "http://router:8000", --workload, "${WORKLOAD:-chat}"]
    depends_on:
      router: {condition: service_healthy}
      worker: {condition: service_healthy}
    environment:
      API_KEY_FILE: /secrets/keys/admin.key
    healthcheck: {disable: true}
    volumes: ["keys:/secrets/keys:ro"]
