{{- define "keylane.restoreSpec" -}}
{{- $env := dict "BACKUP" .Values.restoreFrom -}}
{{- $claims := dict "backups" (include "keylane.backupClaim" .) "data" (printf "data-%s-0" (include "keylane.name" .)) -}}
backoffLimit: 0
template: {{- include "keylane.jobPod" (dict "root" . "script" "restore" "env" $env "claims" $claims) | nindent 2 }}
{{- end }}

{{- if .Values.restoreFrom }}
# The first node's volume. The StatefulSet finds it by its name.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: data-{{ include "keylane.name" . }}-0
  labels: {{- include "keylane.nodeLabels" . | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep
spec: {{- include "keylane.claim" .Values.storage | nindent 2 }}
---
# Not an init container, which would restore again whenever the node lost its volume.
{{ include "keylane.job" (dict "root" . "name" "restore" "spec" (include "keylane.restoreSpec" .)) }}
{{- end }}
