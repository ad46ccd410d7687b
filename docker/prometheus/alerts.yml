groups:
  # What the daemon cannot tell anyone itself.
  - name: stepwatch-daemon
    rules:
      - alert: StepwatchDaemonDown
        expr: up{job="stepwatch"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The daemon at {{ $labels.instance }} cannot be scraped, so a dead run may go unreported."

      - alert: StepwatchAlertsStuck
        expr: time() - stepwatch_alerts_oldest_timestamp_seconds > 600
        labels: {severity: critical}
        annotations:
          summary: "Alerts for {{ $labels.destination }} have waited over 10 minutes; run `stepwatch alerts test`."

      - alert: StepwatchAlertsRefused
        expr: increase(stepwatch_alert_posts_total{result="failed"}[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: "An alert for {{ $labels.destination }} was not delivered; run `stepwatch alerts test`."

      - alert: StepwatchAlertsMisconfigured
        expr: stepwatch_alerts_configuration_problems > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The alert settings at {{ $labels.instance }} have a mistake; run `stepwatch alerts test`."

      - alert: StepwatchHomeFilling
        expr: stepwatch_home_free_bytes < 1e9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The daemon at {{ $labels.instance }} has less than 1 GB of disk left."

      - alert: StepwatchDatabaseDamaged
        expr: stepwatch_damaged_databases > 0
        labels: {severity: warning}
        annotations:
          summary: "The database at {{ $labels.instance }} was damaged; run `stepwatch daemon status` there."

      - alert: StepwatchStepsDropped
        expr: increase(stepwatch_run_dropped_steps_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "Step records of run {{ $labels.run }} were lost on the way to the daemon."

      - alert: StepwatchDeliveriesDropped
        expr: delta(stepwatch_dropped_deliveries[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "Files in the spool at {{ $labels.instance }} were refused or have expired."

  # Summaries give a run's id: its name is a user's text, which a receiver might take for markup.
  - name: stepwatch-runs
    rules:
      - alert: StepwatchRunFault
        expr: stepwatch_run_incident_timestamp_seconds{severity="fault"}
        labels: {severity: critical}
        annotations:
          summary: "Run {{ $labels.run }} has the fault {{ $labels.rule }}."

      - alert: StepwatchRunWarning
        expr: stepwatch_run_incident_timestamp_seconds{severity="warning"}
        labels: {severity: warning}
        annotations:
          summary: "Run {{ $labels.run }} has the warning {{ $labels.rule }}."

  - name: stepwatch-gpus
    rules:
      - alert: StepwatchGpuLost
        expr: stepwatch_gpu_lost == 1
        labels: {severity: critical}
        annotations:
          summary: "GPU {{ $labels.gpu }} of {{ $labels.host }} has fallen off the bus."

      - alert: StepwatchGpuMemoryErrors
        expr: increase(stepwatch_gpu_ecc_errors_total{kind="uncorrected"}[1h]) > 0
        labels: {severity: critical}
        annotations:
          summary: "GPU {{ $labels.gpu }} of {{ $labels.host }} has new uncorrected memory errors."

      - alert: StepwatchGpuThrottled
        expr: avg_over_time(stepwatch_gpu_throttled[10m]) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Heat or the power supply slows GPU {{ $labels.gpu }} of {{ $labels.host }}."
