apiVersion: 1
datasources:
  - name: Prometheus
    uid: stepwatch-prometheus
    type: prometheus
    access: proxy
    url: http://prometheus:9090
    isDefault: true
