# What every variant includes: the secrets, NATS, and with `--profile monitoring` Prometheus and Grafana.
x-outside: &outside
  restart: unless-stopped
  stop_grace_period: 30s
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging: {driver: json-file, options: {max-size: 20m}}
  # Docker may hand its proxy to containers, and the health checks must not go through it.
  environment: {http_proxy: ""}
  # The group that may read the secrets.
  group_add: ["10001"]
  depends_on:
    secrets: {condition: service_completed_successfully}

services:
  secrets:
    extends: {file: templates.yaml, service: tool}
    entrypoint: [provision]
    environment:
      NATS_ADDRESS: nats:4222
    healthcheck: {disable: true}
    network_mode: none
    volumes: ["bus:/secrets/bus", "keys:/secrets/keys", "metrics-key:/secrets/metrics", "grafana-password:/secrets/grafana"]

  nats:
    <<: *outside
    image: nats:2.11-alpine
    user: "65534"
    command: [nats-server, --config, /etc/nats/kvroute.conf]
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8222/healthz"]
      interval: 5s
    volumes: ["./nats.conf:/etc/nats/kvroute.conf:ro", "bus:/secrets/bus:ro"]

  prometheus:
    <<: *outside
    profiles: [monitoring]
    image: prom/prometheus:v3.5.0
    entrypoint: [prometheus]
    command:
      - --config.file=/etc/prometheus/prometheus.yaml
      - --web.listen-address=0.0.0.0:9090
      - --storage.tsdb.path=/prometheus
      - --storage.tsdb.retention.size=5GB
      - --storage.tsdb.retention.time=15d
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:9090/-/ready"]
      interval: 5s
      start_period: 5m
    volumes: ["./monitoring/prometheus:/etc/prometheus:ro", "metrics-key:/secrets/metrics:ro", "prometheus:/prometheus"]

  grafana:
    <<: *outside
    profiles: [monitoring]
    image: grafana/grafana:12.1.0
    environment:
      GF_SECURITY_ADMIN_PASSWORD__FILE: /secrets/grafana/password
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/provisioning/dashboards/kvroute.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
    ports: ["${GRAFANA_ADDRESS:-127.0.0.1:3000}:3000"]
    volumes:
      - ./monitoring/grafana/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ./monitoring/grafana/datasources:/etc/grafana/provisioning/datasources:ro
      - grafana-password:/secrets/grafana:ro
      - grafana:/var/lib/grafana

volumes:
  bus:
  keys:
  metrics-key:
  models:
  usage:
  prometheus:
  grafana:
  grafana-password:
