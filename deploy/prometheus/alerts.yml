groups:
  - name: convd
    rules:
      - alert: ConvdDown
        expr: up{job="convd"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} is gone, or its loop hangs"

      - alert: ConvdDeviceUnhealthy
        expr: convd_device_health{state!="ok"} == 1
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.device }} of {{ $labels.instance }} is {{ $labels.state }}"

      - alert: ConvdRelayStalled
        expr: convd_relay_stalled == 1
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not serve remote clients"

      # A lost or stuck device under systemd shows as restarts, often between two scrapes.
      - alert: ConvdRestarting
        expr: resets(convd_uptime_seconds[30m]) >= 3
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has restarted {{ $value }} times in 30 minutes"

      - alert: ConvdJobsFailing
        expr: >
          sum by (instance, device, code)
          (increase(convd_jobs_failed_total{code=~"device_failed|out_of_memory"}[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "Jobs on {{ $labels.instance }} fail with {{ $labels.code }}"

      - alert: ConvdJobsWaiting
        expr: >
          histogram_quantile(0.9,
          sum by (instance, device, le) (rate(convd_job_wait_seconds_bucket[5m]))) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One job in ten waits over a second for {{ $labels.device }} of {{ $labels.instance }}"

      - alert: ConvdPoolNearlyFull
        expr: >
          convd_pool_used_bytes / convd_pool_limit_bytes > 0.9
          or convd_host_used_bytes / convd_host_budget_bytes > 0.9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: '{{ or $labels.device "Host memory" }} of {{ $labels.instance }} is {{ $value | humanizePercentage }} full'

      - alert: ConvdCachesThrashing
        expr: rate(convd_cache_evictions_total[5m]) > 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps evicting packed weights or plans for lack of memory"

      - alert: ConvdTenantAtLimit
        expr: >
          sum by (instance, tenant) (rate(convd_refusals_total{code=~"quota_exceeded|queue_full"}[5m])) > 0
          or sum by (instance, tenant) (rate(convd_jobs_failed_total{code="quota_exceeded"}[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: '{{ or $labels.tenant "A tenant" }} keeps reaching a limit on {{ $labels.instance }}'

      - alert: ConvdUnknownTokens
        expr: sum by (instance) (rate(convd_refusals_total{code="unauthenticated"}[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Clients of {{ $labels.instance }} keep showing a missing or unknown token"
