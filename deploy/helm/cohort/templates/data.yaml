{{- if not .Values.data.existingClaim }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {{- include "cohort.metadata" (list . "data") | nindent 2 }}
  # It holds the trained adapters, which must outlive the release.
  annotations: {helm.sh/resource-policy: keep}
spec:
  accessModes: [{{ .Values.data.accessMode }}]
  {{- with .Values.data.storageClass }}
  storageClassName: {{ . }}
  {{- end }}
  resources:
    requests: {storage: {{ .Values.data.size }}}
{{- end }}
