global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: stepwatch
    authorization:
      credentials_file: /run/secrets/stepwatch_token
    static_configs:
      - targets: ["daemon:8765"]
