{{/* Also the name of the job API's service. Short enough for the longest suffix. */}}
{{- define "cohort.name" -}}
{{- $name := ternary .Release.Name (printf "%s-cohort" .Release.Name) (contains "cohort" .Release.Name) -}}
{{- $name | trunc 40 | trimSuffix "-" -}}
{{- end }}

{{- define "cohort.secret" -}}
{{ .Values.access.existingSecret | default (include "cohort.name" .) }}
{{- end }}

{{- define "cohort.selector" -}}
app.kubernetes.io/name: cohort
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* The next three take (list ROOT COMPONENT). */}}
{{- define "cohort.labels" -}}
{{ include "cohort.selector" (first .) }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "cohort.metadata" -}}
name: {{ include "cohort.name" (first .) }}-{{ last . }}
labels: {{- include "cohort.labels" . | nindent 2 }}
{{- end }}

{{/* Gives each pod's address under one name. A pod that is loading must be reachable too. */}}
{{- define "cohort.headlessService" -}}
apiVersion: v1
kind: Service
metadata: {{- include "cohort.metadata" . | nindent 2 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "cohort.labels" . | nindent 4 }}
  ports:
    - {name: https, port: 9400}
{{- end }}

{{/* The flags that learners and workers share. */}}
{{- define "cohort.serviceArgs" -}}
- --http=0.0.0.0:9400
- --token-file=/srv/access/token
- --tls-cert=/srv/access/tls.crt
- --tls-key=/srv/access/tls.key
{{- if .Values.logJson }}
- --log-json
{{- end }}
{{- end }}

{{/* Helm reads every number of a values file as a float, and prints a large one with an exponent. */}}
{{- define "cohort.text" -}}
{{ ternary (toJson .) (toString .) (kindIs "float64" .) }}
{{- end }}

{{- define "cohort.env" -}}
{{- range .Values.env }}
{{- $variable := deepCopy . }}
{{- if hasKey . "value" }}
{{- $_ := set $variable "value" (ternary "" (include "cohort.text" .value) (kindIs "invalid" .value)) }}
{{- end }}
- {{ toJson $variable }}
{{- end }}
{{- end }}

{{- define "cohort.rewardToken" -}}
- name: COHORT_REWARD_TOKEN
  valueFrom:
    secretKeyRef: {name: {{ include "cohort.secret" . }}, key: reward-token}
{{- end }}

{{/*
A pod's spec, without its container's command, args and env, which follow it. Takes a dict of root,
part (its values), kind (learner, rollout or reward) and gpus.
*/}}
{{- define "cohort.pod" -}}
{{- $values := .root.Values -}}
{{- $reward := eq .kind "reward" -}}
automountServiceAccountToken: false
enableServiceLinks: false
# A stopping learner saves a checkpoint.
terminationGracePeriodSeconds: 40
imagePullSecrets:
  {{- range $values.image.pullSecrets }}
  - {{ toJson (ternary (dict "name" .) . (kindIs "string" .)) }}
  {{- else }} []
  {{- end }}
{{- if and .gpus $values.runtimeClassName }}
runtimeClassName: {{ quote $values.runtimeClassName }}
{{- end }}
nodeSelector: {{ toJson (.part.nodeSelector | default dict) }}
tolerations: {{ toJson (.part.tolerations | default list) }}
affinity: {{ toJson (.part.affinity | default dict) }}
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
volumes:
  - name: data
    persistentVolumeClaim:
      claimName: {{ $values.data.existingClaim | default (printf "%s-data" (include "cohort.name" .root)) }}
  - name: models
    {{- if $values.models.existingClaim }}
    persistentVolumeClaim: {claimName: {{ $values.models.existingClaim }}}
    {{- else }}
    emptyDir: {}
    {{- end }}
  - {name: shm, emptyDir: {medium: Memory, sizeLimit: {{ $values.sharedMemory }}}}
  - {name: tmp, emptyDir: {}}
  {{- if not $reward }}
  - name: access
    secret: {secretName: {{ include "cohort.secret" .root }}, defaultMode: 288}
  {{- end }}
  {{- range .part.extraVolumes }}
  - {{ toJson . }}
  {{- end }}
containers:
  - name: {{ .kind }}
    image: {{ .part.image | default (printf "%s:%s" $values.image.repository (include "cohort.text" ($values.image.tag | default .root.Chart.AppVersion))) | quote }}
    imagePullPolicy: {{ $values.image.pullPolicy }}
    workingDir: /srv/data
    securityContext:
      allowPrivilegeEscalation: false
      readOnlyRootFilesystem: true
      capabilities: {drop: [ALL]}
    {{- $resources := deepCopy (.part.resources | default dict) }}
    {{- if .gpus }}
    {{- $resources = merge $resources (dict "limits" (dict $values.gpuResource .gpus)) }}
    {{- end }}
    resources: {{ toJson $resources }}
    volumeMounts:
      - {name: data, mountPath: /srv/data, readOnly: {{ ne .kind "learner" }}}
      - {name: models, mountPath: /srv/models}
      - {name: shm, mountPath: /dev/shm}
      - {name: tmp, mountPath: /tmp}
      {{- if not $reward }}
      - {name: access, mountPath: /srv/access, readOnly: true}
      {{- end }}
      {{- if eq .kind "learner" }}
      - {name: state, mountPath: /srv/state}
      {{- end }}
      {{- range .part.extraVolumeMounts }}
      - {{ toJson . }}
      {{- end }}
    {{- $scheme := ternary "HTTP" "HTTPS" $reward }}
    ports:
      - {name: {{ lower $scheme }}, containerPort: 9400}
    startupProbe:
      httpGet: {path: /healthz, port: 9400, scheme: {{ $scheme }}}
      periodSeconds: 5
      failureThreshold: 180
    livenessProbe:
      httpGet: {path: /healthz, port: 9400, scheme: {{ $scheme }}}
      periodSeconds: 20
      timeoutSeconds: 10
    readinessProbe:
      httpGet: {path: {{ ternary "/healthz" "/readyz" $reward }}, port: 9400, scheme: {{ $scheme }}}
      timeoutSeconds: 10
{{- end }}
