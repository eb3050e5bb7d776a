{{- range $server := .Values.rewardServers }}
{{- $component := list $ (printf "reward-%s" $server.name) }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "cohort.metadata" $component | nindent 2 }}
spec:
  replicas: {{ dig "replicas" 1 $server }}
  selector:
    matchLabels: {{- include "cohort.labels" $component | nindent 6 }}
  template:
    metadata:
      labels: {{- include "cohort.labels" $component | nindent 8 }}
      annotations: {{ toJson $.Values.podAnnotations }}
    spec:
      {{- include "cohort.pod" (dict "root" $ "part" $server "kind" "reward" "gpus" 0) | nindent 6 }}
          command: [cohort-reward-server]
          args:
            - {{ quote $server.function }}
            - --listen=0.0.0.0:7100
            - --http=0.0.0.0:9400
            {{- range $server.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            {{- include "cohort.rewardToken" $ | nindent 12 }}
            {{- include "cohort.env" $ | nindent 12 }}
---
# Headless, so that each worker spreads its calls over all the pods.
apiVersion: v1
kind: Service
metadata: {{- include "cohort.metadata" $component | nindent 2 }}
spec:
  clusterIP: None
  selector: {{- include "cohort.labels" $component | nindent 4 }}
  ports:
    - {name: grpc, port: 7100}
    - {name: http, port: 9400}
{{- end }}
