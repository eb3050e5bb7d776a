# Scrapes the services of deploy/compose.yaml. Elsewhere, name your own learners and workers, each by
# its --http address.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - rules.yml

scrape_configs:
  - job_name: cohort
    authorization: {credentials_file: /run/secrets/token}
    # For services with TLS:
    # scheme: https
    # tls_config: {ca_file: ca.pem}
    static_configs:
      - targets: ["learner:9400"]
    # The name gives one address for each worker.
    dns_sd_configs:
      - {names: [rollout], type: A, port: 9400}
