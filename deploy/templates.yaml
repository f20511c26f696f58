# The services that the compose files extend. Not for running by itself.
x-kvroute: &kvroute
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  # Docker and Podman both have this driver, which keeps everything unless it is given a limit.
  logging: {driver: json-file, options: {max-size: 20m}}
  build:
    context: ..
    dockerfile: deploy/Dockerfile
    target: router
    args: {EXTRAS: "${EXTRAS:-}"}

x-server: &server
  <<: *kvroute
  restart: unless-stopped
  # Above --drain-delay plus --drain-timeout. A server stops as soon as it is idle.
  stop_grace_period: ${STOP_GRACE_PERIOD:-610s}

# Also here, since an image in OCI format loses the Dockerfile's. The start period covers a model's download.
x-health: &health {interval: 5s, timeout: 5s, start_period: 30m}

# Every service names its image. With one name for two builds, `up` would run whichever came last, and two
# services that build under one name at once can fail.
services:
  tool:
    <<: *kvroute
    image: ${ROUTER_IMAGE:-kvroute-tool}

  router:
    <<: *server
    image: ${ROUTER_IMAGE:-kvroute-router}
    env_file: [{path: router.env, required: false}]
    environment:
      NATS_URL_FILE: /secrets/bus/url
      KVROUTE_API_KEYS: ${API_KEYS:-/secrets/keys/keys.toml}
      # For `docker compose exec router kvroute status`.
      API_KEY_FILE: /secrets/keys/admin.key
      KVROUTE_URL: http://127.0.0.1:8000
    healthcheck:
      <<: *health
      test: [CMD, healthcheck, "127.0.0.1:8000"]
    ports: ["${ROUTER_ADDRESS:-127.0.0.1:8000}:8000"]
    # The last two are for KVROUTE_MODEL_ALIASES and KVROUTE_USAGE_LOG. A mount of the file alone would miss edits.
    volumes: ["bus:/secrets/bus:ro", "keys:/secrets/keys:ro", "./aliases:/aliases:ro", "usage:/usage"]

  # In the small image: mock workers and sidecars.
  light-worker:
    <<: *server
    image: ${ROUTER_IMAGE:-kvroute-worker-light}
    command: [worker]
    env_file: [{path: worker.env, required: false}]
    environment:
      NATS_URL_FILE: /secrets/bus/url
      HF_TOKEN:
    healthcheck:
      <<: *health
      test: [CMD, healthcheck, "127.0.0.1:9400"]
    # Prometheus finds every kind of worker under this one name.
    networks: {default: {aliases: [workers]}}
    volumes: ["bus:/secrets/bus:ro", "models:/models"]

  torch-worker:
    extends: light-worker
    image: ${WORKER_IMAGE:-kvroute-worker}
    build: {target: worker}
    environment:
      KVROUTE_MODEL: ${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}

  cpu-worker:
    extends: torch-worker
    image: ${CPU_WORKER_IMAGE:-kvroute-worker-cpu}
    build:
      args: {TORCH_INDEX_URL: "${TORCH_CPU_INDEX_URL:-}"}
    environment:
      # Each replica would otherwise take every core, and they would slow each other.
      OMP_NUM_THREADS: ${WORKER_THREADS:-2}

volumes:
  bus:
  keys:
  models:
  usage:
