{{- define "keylane.joinSpec" -}}
{{- $env := dict "NODES" (include "keylane.nodes" .) -}}
template: {{- include "keylane.jobPod" (dict "root" . "script" "join" "env" $env) | nindent 2 }}
{{- end }}

{{- if and (gt (int .Values.replicas) 1) (not .Values.restoreFrom) }}
# A new cluster forms by itself, but one that exists takes in a new node only when it is told to.
{{ include "keylane.job" (dict "root" . "name" "join" "spec" (include "keylane.joinSpec" .)) }}
{{- end }}
