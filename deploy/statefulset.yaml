# A cluster of three in the namespace `keylane`. See docs/guides/secure.md for its certificates and tokens.
#
#   kubectl -n keylane create secret generic keylane \
#     --from-file=node.pem --from-file=node-key.pem --from-file=cluster-ca.pem --from-file=tokens.toml
#   kubectl -n keylane apply -f deploy/statefulset.yaml
#
# node.pem must name *.keylane-nodes.keylane.svc and keylane.keylane.svc. Set `image` to where you keep the image.

# The names by which the nodes reach each other. They need them before they have a leader.
apiVersion: v1
kind: Service
metadata:
  name: keylane-nodes
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app: keylane}
  ports:
    - {name: grpc, port: 7420}
    - {name: http, port: 9420}
---
# For clients: the nodes that are ready.
apiVersion: v1
kind: Service
metadata:
  name: keylane
spec:
  selector: {app: keylane}
  ports:
    - {name: grpc, port: 7420}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: keylane
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: keylane}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: keylane
spec:
  serviceName: keylane-nodes
  replicas: 3
  # All start at once. An update still replaces one at a time.
  podManagementPolicy: Parallel
  minReadySeconds: 10
  selector:
    matchLabels: {app: keylane}
  template:
    metadata:
      labels: {app: keylane}
    spec:
      securityContext: {runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001}
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels: {app: keylane}
      # Kubernetes would otherwise set variables such as KEYLANE_PORT.
      enableServiceLinks: false
      containers:
        - name: keylane
          image: keylane
          args:
            - serve
            # A folder of the volume, so that the server owns it.
            - --data=/data/keylane
            - --cluster=keylane-0.keylane-nodes.keylane.svc:7420,keylane-1.keylane-nodes.keylane.svc:7420,keylane-2.keylane-nodes.keylane.svc:7420
            - --tls-cert=/etc/keylane/node.pem
            - --tls-key=/etc/keylane/node-key.pem
            - --tls-cluster-ca=/etc/keylane/cluster-ca.pem
            - --tokens=/etc/keylane/tokens.toml
          ports:
            - {name: grpc, containerPort: 7420}
            - {name: http, containerPort: 9420}
          # Ten minutes to recover a large data directory.
          startupProbe:
            httpGet: {scheme: HTTPS, port: http, path: /livez}
            periodSeconds: 2
            failureThreshold: 300
          livenessProbe:
            httpGet: {scheme: HTTPS, port: http, path: /livez}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {scheme: HTTPS, port: http, path: /readyz}
            periodSeconds: 2
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: secrets, mountPath: /etc/keylane, readOnly: true}
      volumes:
        - name: secrets
          secret: {secretName: keylane, defaultMode: 0440}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 20Gi}
