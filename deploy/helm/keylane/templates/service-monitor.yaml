{{- if .Values.serviceMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "keylane.name" . }}
  labels: {{- merge (include "keylane.labels" . | fromYaml) .Values.serviceMonitor.labels | toYaml | nindent 4 }}
spec:
  # Gives job="keylane", which the alert rules expect.
  jobLabel: app.kubernetes.io/name
  # The nodes' Service, which also lists those that are not ready.
  selector:
    matchLabels: {{- include "keylane.nodeLabels" . | nindent 6 }}
  endpoints:
    - port: http
      path: /metrics
      scheme: https
      interval: {{ .Values.serviceMonitor.interval }}
      authorization:
        credentials: {name: {{ quote .Values.tokens.secretName }}, key: metrics.token}
      tlsConfig:
        serverName: {{ include "keylane.host" . }}
        ca:
          secret: {name: {{ quote .Values.tls.secretName }}, key: ca.crt}
{{- end }}
