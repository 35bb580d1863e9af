# The balancer reports every replica, so their number needs no setting here.
global:
  scrape_interval: 5s

scrape_configs:
  - job_name: balancer
    authorization: &key {credentials_file: /run/secrets/api_key}
    static_configs: [{targets: ["balancer:8000"]}]
  - job_name: coordinator
    authorization: *key
    static_configs: [{targets: ["coordinator:8001"]}]
  - job_name: trainer
    authorization: *key
    static_configs: [{targets: ["trainer:8003"]}]
