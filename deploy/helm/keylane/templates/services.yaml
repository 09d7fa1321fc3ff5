# For clients: the nodes that are ready.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "keylane.name" . }}
  labels: {{- include "keylane.labels" . | nindent 4 }}
  {{- with .Values.service.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "keylane.nodeLabels" . | nindent 4 }}
  ports:
    - {name: grpc, port: 7420, targetPort: grpc, appProtocol: tls}
---
# The names by which the nodes reach each other. They need them before they are ready.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "keylane.name" . }}-nodes
  labels: {{- include "keylane.nodeLabels" . | nindent 4 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "keylane.nodeLabels" . | nindent 4 }}
  ports:
    - {name: grpc, port: 7420, targetPort: grpc, appProtocol: tls}
    - {name: http, port: 9420, targetPort: http, appProtocol: https}
