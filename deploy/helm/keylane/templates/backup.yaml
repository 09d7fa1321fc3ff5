{{- define "keylane.backupSpec" -}}
{{- $env := dict "KEEP" .Values.backup.keep "TIMEOUT_SECONDS" .Values.backup.timeoutSeconds -}}
{{- $claims := dict "backups" (include "keylane.backupClaim" .) -}}
activeDeadlineSeconds: {{ int .Values.backup.timeoutSeconds }}
template: {{- include "keylane.jobPod" (dict "root" . "script" "backup" "env" $env "claims" $claims) | nindent 2 }}
{{- end }}

{{- if and .Values.backup.enabled (not .Values.restoreFrom) }}
apiVersion: batch/v1
kind: CronJob
metadata:
  name: {{ include "keylane.name" . }}-backup
  labels: {{- include "keylane.labels" . | nindent 4 }}
spec:
  schedule: {{ quote .Values.backup.schedule }}
  timeZone: Etc/UTC
  concurrencyPolicy: Forbid
  jobTemplate:
    spec: {{- include "keylane.backupSpec" . | nindent 6 }}
{{- if not .Values.backup.storage.existingClaim }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ include "keylane.backupClaim" . }}
  labels: {{- include "keylane.labels" . | nindent 4 }}
  annotations:
    # The backups outlive the release.
    helm.sh/resource-policy: keep
spec: {{- include "keylane.claim" .Values.backup.storage | nindent 2 }}
{{- $claim := lookup "v1" "PersistentVolumeClaim" .Release.Namespace (include "keylane.backupClaim" .) }}
{{- if ne (dig "status" "phase" "" $claim) "Bound" }}
---
# Many storage classes bind a claim only once a pod uses it, and `helm --wait` waits for that.
{{ include "keylane.job" (dict "root" . "name" "first-backup" "spec" (include "keylane.backupSpec" .)) }}
{{- end }}
{{- end }}
{{- end }}
