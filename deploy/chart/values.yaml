# Required: your build of deploy/Containerfile, with its tag or digest.
image: ""
imagePullPolicy: IfNotPresent
imagePullSecrets: []

# Required: a hub id, a folder under /models, or `demo`. Name a hub id's revision (owner/name@commit),
# or replicas that start on different days may load different weights.
checkpoint: ""

replicas: 1
# Requests that one replica holds. Leave room for those of a replica that goes.
slots: 32
# `cuda` asks for one `gpuResource`. `cpu` asks for none.
device: cuda
gpuResource: nvidia.com/gpu
# More options of `dspark serve`, such as --max-model-len=65536.
extraArgs: []
# A container's `env`, such as HF_TOKEN from a Secret.
env: []
logFormat: json
# Listen on IPv6, for a cluster whose Pods' first address is one.
ipv6: false

keys:
  # The Secret that holds server.key_secret. The default is RELEASE-server-key.
  server: ""
  # The Secret that holds a NAME.key for each engine. The default is RELEASE-allowed-keys.
  allowed: ""
  # No keys and no encryption: whoever sees the traffic can recover prompts. It needs the NetworkPolicy.
  insecure: false

# Each is a volume's source, such as {persistentVolumeClaim: {claimName: models}}.
volumes:
  # At /models, read-only.
  models: {}
  # At /cache: downloads, compiled kernels and tuning. The default is an emptyDir, which each new Pod fills again.
  cache: {}

# The longest that a download, a load and the kernels' compilation may take together.
loadSeconds: 1800
# After SIGTERM, how long engines have to move their requests.
graceSeconds: 30

rollout:
  # A surge needs a spare card. With none, use 0 and 1.
  maxSurge: 1
  maxUnavailable: 0
  # An old replica stays until engines have found the new one, so keep this above the DNS cache's time.
  minReadySeconds: 45

disruptionBudget:
  enabled: true
  maxUnavailable: 1

# Pods of this namespace with the label `dspark-pool: RELEASE` may draft. The lists hold NetworkPolicy peers.
networkPolicy:
  enabled: true
  # Others who may draft.
  engines: []
  # Who may read the metrics.
  scrapers:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}

monitoring:
  # These two need the Prometheus Operator.
  podMonitors: false
  # The rules and the dashboard cover every pool, so one release of a cluster is enough.
  alerts: false
  # A ConfigMap, for Grafana's sidecar.
  dashboard: false
  # What your Prometheus selects by, such as {release: kube-prometheus-stack}.
  labels: {}

# It needs prometheus-adapter, with the rules in monitoring/adapter.yaml. `replicas` is then unused.
autoscaling:
  enabled: false
  minReplicas: 2
  maxReplicas: 4
  # The pool grows when either average over its replicas is passed.
  slotsUsedPercent: 60
  shedRoundsPerSecond: 5

resources:
  requests: {cpu: 2, memory: 8Gi}
  limits: {memory: 16Gi}

runtimeClassName: ""
priorityClassName: ""
nodeSelector: {}
tolerations: []
# The default prefers a node that has no other replica.
affinity: {}
podLabels: {}
podAnnotations: {}
