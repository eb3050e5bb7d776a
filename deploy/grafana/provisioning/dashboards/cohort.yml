apiVersion: 1
providers:
  - name: Cohort
    folder: Cohort
    type: file
    options: {path: /etc/grafana/dashboards}
