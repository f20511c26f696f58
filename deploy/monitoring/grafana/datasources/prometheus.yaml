apiVersion: 1
datasources:
  - name: Prometheus
    uid: kvroute-prometheus
    type: prometheus
    access: proxy
    url: http://prometheus:9090
    isDefault: true
    # The scrape interval, from which $__rate_interval follows.
    jsonData: {timeInterval: 5s}
