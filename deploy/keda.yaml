# Scales the Deployment `order-workers` with KEDA, on the queue `orders`.
#
# Only one worker can handle a key at a time, so the work that can be done side by side is the number
# of ready and leased keys, however many events are pending. A paused queue has no ready keys, so it scales down.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: order-workers
spec:
  scaleTargetRef:
    name: order-workers
  minReplicaCount: 1
  maxReplicaCount: 50
  triggers:
    - type: prometheus
      metadata:
        serverAddress: http://prometheus.monitoring:9090
        query: sum(keylane_ready_keys{queue="orders"} + keylane_leased_keys{queue="orders"})
        # Keys for each replica: a small multiple of one worker's concurrency.
        threshold: "32"
        # While the server is away there is no series, which must not read as an empty queue.
        ignoreNullValues: "false"
