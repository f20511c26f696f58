global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files: [alerts.yaml]

# Docker's DNS gives a name one address for each container, so the targets follow --scale.
scrape_configs:
  - job_name: kvroute-router
    authorization: {credentials_file: /secrets/metrics/key}
    dns_sd_configs: [{names: [router], type: A, port: 8000, refresh_interval: 10s}]

  - job_name: kvroute-worker
    dns_sd_configs: [{names: [workers], type: A, port: 9400, refresh_interval: 10s}]
