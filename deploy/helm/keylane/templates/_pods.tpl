{{/* The fields that every pod's spec has. */}}
{{- define "keylane.pod" -}}
automountServiceAccountToken: false
{{- /* Kubernetes would otherwise set variables such as KEYLANE_PORT. */}}
enableServiceLinks: false
{{- /* With the default fsGroupChangePolicy, every start would open the private data files to the group. */}}
{{- $defaults := dict "runAsNonRoot" true "fsGroupChangePolicy" "OnRootMismatch" "seccompProfile" (dict "type" "RuntimeDefault") }}
securityContext: {{- merge (dict) (.Values.podSecurityContext | default dict) $defaults | toYaml | nindent 2 }}
{{- with .Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- with .Values.nodeSelector }}
nodeSelector: {{- toYaml . | nindent 2 }}
{{- end }}
{{- with .Values.tolerations }}
tolerations: {{- toYaml . | nindent 2 }}
{{- end }}
{{- with .Values.priorityClassName }}
priorityClassName: {{ quote . }}
{{- end }}
{{- end }}

{{/* The fields that every container has. */}}
{{- define "keylane.container" -}}
image: {{ printf "%s:%s" .Values.image.repository (include "keylane.text" (.Values.image.tag | default .Chart.AppVersion)) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{/* A value as text. Helm alone would print the number 1000000 as 1e+06. */}}
{{- define "keylane.text" -}}
{{ kindIs "string" . | ternary . (toJson .) }}
{{- end }}

{{/* A volume claim's spec, from values with `size` and `className`. */}}
{{- define "keylane.claim" -}}
accessModes: [ReadWriteOnce]
{{- with .className }}
storageClassName: {{ quote . }}
{{- end }}
resources:
  requests: {storage: {{ .size }}}
{{- end }}
