{{- if not .Values.access.existingSecret }}
{{- $name := include "cohort.name" . }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels: {{- include "cohort.selector" . | nindent 4 }}
{{- with (lookup "v1" "Secret" .Release.Namespace $name).data }}
data: {{ toJson . }}
{{- else }}
{{- $authority := genCA (printf "%s authority" $name) 3650 }}
{{- $full := printf "%s.%s" $name .Release.Namespace }}
{{- /* The loopback names are for kubectl port-forward. */}}
{{- $names := list $name $full (printf "%s.svc" $full) "localhost" }}
{{- $certificate := genSignedCert $name (list "127.0.0.1") $names 3650 $authority }}
data:
  token: {{ randAlphaNum 48 | b64enc }}
  reward-token: {{ randAlphaNum 48 | b64enc }}
  ca.crt: {{ $authority.Cert | b64enc }}
  tls.crt: {{ $certificate.Cert | b64enc }}
  tls.key: {{ $certificate.Key | b64enc }}
{{- end }}
{{- end }}
