apiVersion: 1
providers:
  - name: stepwatch
    type: file
    options:
      path: /etc/grafana/dashboards
