apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "keylane.name" . }}
  labels: {{- include "keylane.labels" . | nindent 4 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "keylane.nodeLabels" . | nindent 6 }}
