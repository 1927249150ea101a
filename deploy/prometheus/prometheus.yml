# Scrapes a daemon that has `metrics = 127.0.0.1:9410` and a `metrics_token`.
rule_files:
  - alerts.yml

scrape_configs:
  - job_name: convd
    scrape_interval: 15s
    # Without this, the metrics are sums over all tenants.
    authorization:
      credentials_file: metrics-token
    static_configs:
      - targets: ["127.0.0.1:9410"]
