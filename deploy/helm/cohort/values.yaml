image:
  # Built from deploy/Dockerfile and pushed to your registry.
  repository: cohort
  # Empty takes the chart's appVersion. Quote a tag such as "1.10".
  tag: ""
  pullPolicy: IfNotPresent
  # Names of secrets.
  pullSecrets: []

learner:
  replicas: 1
  # A pod runs one rank for each of its GPUs, which keeps NVLink between them.
  ranksPerPod: 1
  # Without GPUs, the ranks run on the CPU.
  gpu: true
  extraArgs: []
  # For what extraArgs name, such as a --users file or a --model-dir.
  extraVolumes: []
  extraVolumeMounts: []
  resources:
    requests: {cpu: "4", memory: 16Gi}
  nodeSelector: {}
  tolerations: []
  affinity: {}

rollout:
  # One GPU each. Workers may come and go during a job.
  replicas: 1
  gpu: true
  extraArgs: []
  extraVolumes: []
  extraVolumeMounts: []
  resources:
    requests: {cpu: "4", memory: 16Gi}
  nodeSelector: {}
  tolerations: []
  affinity: {}

# Python rewards that run in pods of their own. A function's file lies in the data volume.
#   - {name: judge, function: "rewards.py:judge", replicas: 2}
# Optional: image, extraArgs, extraVolumes, extraVolumeMounts, resources, nodeSelector,
# tolerations, affinity.
rewardServers: []

# Datasets and output folders. Every pod mounts it, and only learners write.
data:
  existingClaim: ""
  size: 100Gi
  storageClass: ""
  accessMode: ReadWriteMany

# The queue of jobs.
state:
  size: 1Gi
  storageClass: ""

# The Hugging Face cache. Without a claim, each pod downloads its own copy.
models:
  existingClaim: ""

access:
  # A secret with token, reward-token, tls.crt, tls.key and ca.crt. The certificate must hold the
  # name of the release's service. Empty makes one at the first install, and keeps it. Tools that
  # render the chart without a cluster, such as Argo CD, need a secret of your own.
  existingSecret: ""

# For every container, such as HF_TOKEN from a secret, or NCCL's settings.
env: []
logJson: true
sharedMemory: 2Gi
gpuResource: nvidia.com/gpu
# For pods with GPUs. k3s, for one, needs "nvidia".
runtimeClassName: ""
# For every pod, such as those that attach an RDMA network.
podAnnotations: {}

# NCCL and Gloo authenticate nobody, so only the release's own pods may reach their ports.
networkPolicy:
  enabled: true
  # Who else may reach the job API, and the HTTP port.
  clients:
    - podSelector: {}
  monitoring:
    - podSelector: {}
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}

# Needs the Prometheus Operator.
serviceMonitor:
  enabled: false
  interval: 15s
  labels: {}
