{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "cohort.metadata" (list . "ingress") | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "cohort.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    # NCCL, Gloo and a job's own Python rewards choose their ports.
    - from:
        - podSelector:
            matchLabels: {{- include "cohort.selector" . | nindent 14 }}
    {{- /* A rule with an empty list of peers would admit everyone. */}}
    {{- with .Values.networkPolicy.clients }}
    - {from: {{ toJson . }}, ports: [{port: 7000}]}
    {{- end }}
    {{- with .Values.networkPolicy.monitoring }}
    - {from: {{ toJson . }}, ports: [{port: 9400}]}
    {{- end }}
{{- end }}
