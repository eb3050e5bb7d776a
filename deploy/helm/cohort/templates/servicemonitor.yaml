{{- if .Values.serviceMonitor.enabled }}
{{- $secret := include "cohort.secret" . }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "cohort.name" . }}
  labels: {{- include "cohort.selector" . | nindent 4 }}
    {{- with .Values.serviceMonitor.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  # Makes it job="cohort", which the alert rules ask for.
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels: {{- include "cohort.selector" . | nindent 6 }}
  endpoints:
    # Learners and workers.
    - port: https
      scheme: https
      interval: {{ .Values.serviceMonitor.interval }}
      authorization:
        credentials: {name: {{ $secret }}, key: token}
      tlsConfig:
        serverName: {{ include "cohort.name" . }}
        ca:
          secret: {name: {{ $secret }}, key: ca.crt}
    # Reward servers.
    - port: http
      interval: {{ .Values.serviceMonitor.interval }}
{{- end }}
