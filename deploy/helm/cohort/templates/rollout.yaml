{{- $component := list . "rollout" }}
{{- $rollout := .Values.rollout }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "cohort.metadata" $component | nindent 2 }}
spec:
  replicas: {{ $rollout.replicas }}
  # A new worker may need the GPU of an old one.
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- include "cohort.labels" $component | nindent 6 }}
  template:
    metadata:
      labels: {{- include "cohort.labels" $component | nindent 8 }}
      annotations: {{ toJson $.Values.podAnnotations }}
    spec:
      {{- include "cohort.pod" (dict "root" . "part" $rollout "kind" "rollout" "gpus" (ternary 1 0 $rollout.gpu)) | nindent 6 }}
          command: [cohort, rollout]
          args:
            - --learner={{ include "cohort.name" . }}:7000
            - --tls-ca=/srv/access/ca.crt
            - --name=$(POD_NAME)
            - --device={{ ternary "cuda" "cpu" $rollout.gpu }}
            {{- include "cohort.serviceArgs" . | nindent 12 }}
            {{- range $rollout.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - name: POD_NAME
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
            {{- include "cohort.env" $ | nindent 12 }}
---
{{ include "cohort.headlessService" $component }}
