# For `promtool test rules`. In each case, instance "ill" must alert and instance "well" must not.
rule_files:
  - ../../deploy/prometheus/alerts.yml

tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="convd", instance="ill"}', values: 1 0 0 0}
      - {series: 'up{job="convd", instance="well"}', values: 1 1 1 0}
      - {series: 'up{job="other", instance="well"}', values: 0 0 0 0}
    alert_rule_test:
      - alertname: ConvdDown
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical, job: convd, instance: ill}
            exp_annotations: {summary: "ill is gone, or its loop hangs"}

  - interval: 1m
    input_series:
      - {series: 'convd_device_health{instance="ill", device="cuda:0", state="stuck"}', values: 0 1}
      - {series: 'convd_device_health{instance="well", device="cpu", state="stuck"}', values: 0 0}
      - {series: 'convd_device_health{instance="well", device="cpu", state="ok"}', values: 1 1}
    alert_rule_test:
      - alertname: ConvdDeviceUnhealthy
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: critical, instance: ill, device: "cuda:0", state: stuck}
            exp_annotations: {summary: "cuda:0 of ill is stuck"}

  - interval: 1m
    input_series:
      - {series: 'convd_relay_stalled{instance="ill"}', values: 0 1}
      - {series: 'convd_relay_stalled{instance="well"}', values: 1 0}
    alert_rule_test:
      - alertname: ConvdRelayStalled
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: critical, instance: ill}
            exp_annotations: {summary: ill does not serve remote clients}

  - interval: 1m
    input_series:
      - {series: 'convd_uptime_seconds{instance="ill"}', values: 900 30 90 20 80 10}
      - {series: 'convd_uptime_seconds{instance="well"}', values: 900 30+60x4}
    alert_rule_test:
      - alertname: ConvdRestarting
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, instance: ill}
            exp_annotations: {summary: ill has restarted 3 times in 30 minutes}

  - interval: 1m
    input_series:
      - series: 'convd_jobs_failed_total{instance="ill", device="cpu", tenant="a", code="device_failed"}'
        values: 0 0 1
      - series: 'convd_jobs_failed_total{instance="well", device="cpu", code="cancelled"}'
        values: 0 5 9
    alert_rule_test:
      - alertname: ConvdJobsFailing
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: warning, instance: ill, device: cpu, code: device_failed}
            exp_annotations: {summary: Jobs on ill fail with device_failed}

  - interval: 1m
    input_series:
      - {series: 'convd_job_wait_seconds_bucket{instance="ill", device="cpu", le="1"}', values: 0+80x15}
      - {series: 'convd_job_wait_seconds_bucket{instance="ill", device="cpu", le="3"}', values: 0+100x15}
      - {series: 'convd_job_wait_seconds_bucket{instance="ill", device="cpu", le="+Inf"}', values: 0+100x15}
      - {series: 'convd_job_wait_seconds_bucket{instance="well", device="cpu", le="1"}', values: 0+95x15}
      - {series: 'convd_job_wait_seconds_bucket{instance="well", device="cpu", le="3"}', values: 0+100x15}
      - {series: 'convd_job_wait_seconds_bucket{instance="well", device="cpu", le="+Inf"}', values: 0+100x15}
    alert_rule_test:
      - alertname: ConvdJobsWaiting
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, instance: ill, device: cpu}
            exp_annotations: {summary: One job in ten waits over a second for cpu of ill}

  - interval: 1m
    input_series:
      - {series: 'convd_pool_used_bytes{instance="ill", device="cpu"}', values: 95+0x10}
      - {series: 'convd_pool_limit_bytes{instance="ill", device="cpu"}', values: 100+0x10}
      - {series: 'convd_pool_used_bytes{instance="well", device="cpu"}', values: 50+0x5 95+0x4}
      - {series: 'convd_pool_limit_bytes{instance="well", device="cpu"}', values: 100+0x10}
      - {series: 'convd_host_used_bytes{instance="ill"}', values: 92+0x10}
      - {series: 'convd_host_budget_bytes{instance="ill"}', values: 100+0x10}
    alert_rule_test:
      - alertname: ConvdPoolNearlyFull
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, instance: ill, device: cpu}
            exp_annotations: {summary: cpu of ill is 95% full}
          - exp_labels: {severity: warning, instance: ill}
            exp_annotations: {summary: Host memory of ill is 92% full}

  - interval: 1m
    input_series:
      - {series: 'convd_refusals_total{instance="ill", tenant="a", code="queue_full"}', values: 0+1x20}
      - {series: 'convd_jobs_failed_total{instance="ill", code="quota_exceeded"}', values: 0+1x20}
      - {series: 'convd_refusals_total{instance="ill", code="unauthenticated"}', values: 0+1x20}
      - {series: 'convd_refusals_total{instance="well", code="queue_full"}', values: 0 9+0x19}
      - {series: 'convd_refusals_total{instance="well", code="unauthenticated"}', values: 0 1+0x19}
    alert_rule_test:
      - alertname: ConvdTenantAtLimit
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, instance: ill, tenant: a}
            exp_annotations: {summary: a keeps reaching a limit on ill}
          - exp_labels: {severity: warning, instance: ill}
            exp_annotations: {summary: A tenant keeps reaching a limit on ill}
      - alertname: ConvdUnknownTokens
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, instance: ill}
            exp_annotations: {summary: Clients of ill keep showing a missing or unknown token}

  - interval: 1m
    input_series:
      - {series: 'convd_cache_evictions_total{instance="ill"}', values: 0+600x20}
      - {series: 'convd_cache_evictions_total{instance="well"}', values: 0 600+1x19}
    alert_rule_test:
      - alertname: ConvdCachesThrashing
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, instance: ill}
            exp_annotations: {summary: ill keeps evicting packed weights or plans for lack of memory}
