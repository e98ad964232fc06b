global:
  scrape_interval: 15s
rule_files:
  - alerts.yml
scrape_configs:
  - job_name: radixkv
    static_configs:
      - targets: ["127.0.0.1:8000"]
    # A server that has keys wants the operator's, and a sidecar that has a token wants that:
    # authorization: {credentials_file: operator.key}
