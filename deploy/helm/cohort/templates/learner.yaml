{{- $name := include "cohort.name" . }}
{{- $component := list . "learner" }}
{{- $learner := .Values.learner }}
{{- $leader := printf "%s-learner-0.%s-learner" $name $name }}
apiVersion: apps/v1
kind: StatefulSet
metadata: {{- include "cohort.metadata" $component | nindent 2 }}
spec:
  serviceName: {{ $name }}-learner
  replicas: {{ $learner.replicas }}
  # Ranks wait for each other and run one release, so they cannot start or change one at a time.
  podManagementPolicy: Parallel
  updateStrategy:
    type: {{ ternary "OnDelete" "RollingUpdate" (gt (int $learner.replicas) 1) }}
  selector:
    matchLabels: {{- include "cohort.labels" $component | nindent 6 }}
  template:
    metadata:
      labels: {{- include "cohort.labels" $component | nindent 8 }}
      annotations: {{ toJson $.Values.podAnnotations }}
    spec:
      {{- $gpus := ternary (int $learner.ranksPerPod) 0 $learner.gpu }}
      {{- include "cohort.pod" (dict "root" . "part" $learner "kind" "learner" "gpus" $gpus) | nindent 6 }}
          {{- if gt (int $learner.ranksPerPod) 1 }}
          command:
            - torchrun
            - --nnodes={{ $learner.replicas }}
            - --nproc-per-node={{ $learner.ranksPerPod }}
            - --node-rank=$(POD_INDEX)
            - --master-addr={{ $leader }}
            - --master-port=29500
            - --no-python
            - cohort
            - learner
          {{- else }}
          command:
            - cohort
            - learner
            - --rank=$(POD_INDEX)
            - --world-size={{ $learner.replicas }}
            - --master-addr={{ $leader }}
            - --master-port=29500
          {{- end }}
          args:
            - --listen=0.0.0.0:7000
            - --advertise=$(POD_IP)
            - --state-dir=/srv/state
            - --data-root=/srv/data
            - --device={{ ternary "cuda" "cpu" $learner.gpu }}
            {{- include "cohort.serviceArgs" . | nindent 12 }}
            {{- range .Values.rewardServers }}
            - --allow-reward={{ $name }}-reward-{{ .name }}:7100
            {{- end }}
            {{- range $learner.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - name: POD_INDEX
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']"}
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            {{- include "cohort.rewardToken" . | nindent 12 }}
            {{- include "cohort.env" $ | nindent 12 }}
  volumeClaimTemplates:
    - metadata: {name: state}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.state.storageClass }}
        storageClassName: {{ . }}
        {{- end }}
        resources:
          requests: {storage: {{ .Values.state.size }}}
---
{{ include "cohort.headlessService" $component }}
---
# The job API and the page. Workers and clients need them while a job loads, too.
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- include "cohort.labels" (list . "api") | nindent 4 }}
spec:
  publishNotReadyAddresses: true
  selector:
    statefulset.kubernetes.io/pod-name: {{ $name }}-learner-0
  ports:
    - {name: api, port: 7000}
    - {name: page, port: 9400}
