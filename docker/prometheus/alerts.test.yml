# promtool test rules alerts.test.yml
# Each rule has a series that must fire it and a look-alike that must not.
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: a daemon that stays down, and one that restarts
    interval: 1m
    input_series:
      - {series: 'up{job="stepwatch", instance="a"}', values: 1 0 0 0}
      - {series: 'up{job="stepwatch", instance="b"}', values: 1 1 1 0}
      - {series: 'up{job="node", instance="c"}', values: 0 0 0 0}
    alert_rule_test:
      - alertname: StepwatchDaemonDown
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical, job: stepwatch, instance: a}
            exp_annotations: {summary: "The daemon at a cannot be scraped, so a dead run may go unreported."}

  - name: the outbox
    interval: 1m
    input_series:
      - {series: 'stepwatch_alerts_oldest_timestamp_seconds{destination="lab"}', values: 0x11}
      - {series: 'stepwatch_alerts_oldest_timestamp_seconds{destination="busy"}', values: 0+60x11}
      - {series: 'stepwatch_alert_posts_total{destination="lab", result="failed"}', values: 0x5 1x5}
      - {series: 'stepwatch_alert_posts_total{destination="busy", result="failed"}', values: 3x5 0x5}
      - {series: 'stepwatch_alert_posts_total{destination="busy", result="postponed"}', values: 0+1x11}
      - {series: 'stepwatch_alerts_configuration_problems{instance="a"}', values: 1x11}
      - {series: 'stepwatch_alerts_configuration_problems{instance="b"}', values: 0x9 1 1}
    alert_rule_test:
      - alertname: StepwatchAlertsStuck
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: critical, destination: lab}
            exp_annotations: {summary: "Alerts for lab have waited over 10 minutes; run `stepwatch alerts test`."}
      - alertname: StepwatchAlertsRefused
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning, destination: lab, result: failed}
            exp_annotations: {summary: "An alert for lab was not delivered; run `stepwatch alerts test`."}
      - alertname: StepwatchAlertsMisconfigured
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: "The alert settings at a have a mistake; run `stepwatch alerts test`."}

  - name: storage
    interval: 1m
    input_series:
      - {series: 'stepwatch_home_free_bytes{instance="a"}', values: 500000000x6}
      - {series: 'stepwatch_home_free_bytes{instance="b"}', values: 5000000000x6}
      - {series: 'stepwatch_run_dropped_steps_total{run="aa"}', values: 0x3 40x2}
      - {series: 'stepwatch_run_dropped_steps_total{run="bb"}', values: 40x6}
      - {series: 'stepwatch_dropped_deliveries{instance="a"}', values: 0x3 1x2}
      - {series: 'stepwatch_dropped_deliveries{instance="b"}', values: 3x3 2x2}
      - {series: 'stepwatch_damaged_databases{instance="a"}', values: 0x3 1x2}
      - {series: 'stepwatch_damaged_databases{instance="b"}', values: 1x3 0x2}
    alert_rule_test:
      - alertname: StepwatchDatabaseDamaged
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: "The database at a was damaged; run `stepwatch daemon status` there."}
      - alertname: StepwatchHomeFilling
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: "The daemon at a has less than 1 GB of disk left."}
      - alertname: StepwatchStepsDropped
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, run: aa}
            exp_annotations: {summary: "Step records of run aa were lost on the way to the daemon."}
      - alertname: StepwatchDeliveriesDropped
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: "Files in the spool at a were refused or have expired."}

  - name: incidents that are open, and a stall that has ended
    interval: 1m
    input_series:
      - {series: 'stepwatch_run_incident_timestamp_seconds{run="aa", rule="killed", severity="fault"}', values: 5x2}
      - {series: 'stepwatch_run_incident_timestamp_seconds{run="bb", rule="stalled", severity="fault"}', values: 5 stale}
      - series: 'stepwatch_run_incident_timestamp_seconds{run="cc", rule="divergence", severity="warning"}'
        values: 5x2
    alert_rule_test:
      - alertname: StepwatchRunFault
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: critical, run: aa, rule: killed}
            exp_annotations: {summary: "Run aa has the fault killed."}
      - alertname: StepwatchRunWarning
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: warning, run: cc, rule: divergence}
            exp_annotations: {summary: "Run cc has the warning divergence."}

  - name: a failing GPU, and one with old errors and a moment of heat
    interval: 1m
    input_series:
      - {series: 'stepwatch_gpu_lost{host="n", gpu="0"}', values: 0x19 1}
      - {series: 'stepwatch_gpu_lost{host="n", gpu="1"}', values: 0x20}
      - {series: 'stepwatch_gpu_ecc_errors_total{host="n", gpu="0", kind="uncorrected"}', values: 0x10 1x9}
      - {series: 'stepwatch_gpu_ecc_errors_total{host="n", gpu="1", kind="uncorrected"}', values: 2x20}
      - {series: 'stepwatch_gpu_ecc_errors_total{host="n", gpu="1", kind="corrected"}', values: 0+1x20}
      - {series: 'stepwatch_gpu_throttled{host="n", gpu="0"}', values: 1x20}
      - {series: 'stepwatch_gpu_throttled{host="n", gpu="1"}', values: 1 1 0x16 1 1}
    alert_rule_test:
      - alertname: StepwatchGpuLost
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical, host: "n", gpu: "0"}
            exp_annotations: {summary: "GPU 0 of n has fallen off the bus."}
      - alertname: StepwatchGpuMemoryErrors
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical, host: "n", gpu: "0", kind: uncorrected}
            exp_annotations: {summary: "GPU 0 of n has new uncorrected memory errors."}
      - alertname: StepwatchGpuThrottled
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, host: "n", gpu: "0"}
            exp_annotations: {summary: "Heat or the power supply slows GPU 0 of n."}
