# docs/helm.md describes every value, and docs/guides/kubernetes.md shows how to install the chart.

image:
  # Required: where you pushed the image that the Dockerfile builds.
  repository: ""
  # The default is the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

tls:
  # Required: a Secret with tls.crt, tls.key and ca.crt. That CA must sign only the nodes' certificate.
  secretName: ""

tokens:
  # Required: a Secret with tokens.toml and admin.token, and with metrics.token for the ServiceMonitor.
  secretName: ""

replicas: 3
# To lower `replicas`, first remove the nodes from the cluster, and then set this to the new number too.
scaleDownTo: null

# Server settings, by their names in docs/server.md.
settings:
  # Allow twice this much memory, plus cache-size, plus 1 GiB.
  memory-budget: 1GiB

resources:
  requests: {cpu: 500m, memory: 4Gi}
  limits: {memory: 4Gi}

storage:
  size: 20Gi
  className: ""

service:
  type: ClusterIP
  annotations: {}

# `required` gives each node a machine of its own. `preferred` lets nodes share one.
antiAffinity: required
nodeSelector: {}
tolerations: []
priorityClassName: ""
podAnnotations: {}
podLabels: {}
podSecurityContext:
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001

startupSeconds: 600
shutdownDelaySeconds: 5
clusterDomain: cluster.local
# "[::]" if pods have IPv6 addresses.
listenHost: 0.0.0.0

serviceMonitor:
  enabled: false
  interval: 30s
  labels: {}

backup:
  enabled: true
  # In UTC.
  schedule: "0 3 * * *"
  keep: 7
  timeoutSeconds: 21600
  storage:
    size: 50Gi
    className: ""
    existingClaim: ""

# A file on the backup volume, or `latest`. While this is set, the chart restores it and starts no node.
restoreFrom: ""

jobResources:
  requests: {cpu: 100m, memory: 128Mi}
