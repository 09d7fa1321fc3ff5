{{/* The name of the StatefulSet and of the clients' Service, and the prefix of all other names. */}}
{{- define "keylane.name" -}}
{{ .Release.Name }}{{ if not (contains "keylane" .Release.Name) }}-keylane{{ end }}
{{- end }}

{{/* The name by which clients in any namespace reach the cluster. */}}
{{- define "keylane.host" -}}
{{ include "keylane.name" . }}.{{ .Release.Namespace }}.svc
{{- end }}

{{/* The domain of the nodes' names. It is complete, because only a pod's full name is in its /etc/hosts. */}}
{{- define "keylane.nodeDomain" -}}
{{ include "keylane.name" . }}-nodes.{{ .Release.Namespace }}.svc.{{ .Values.clusterDomain }}
{{- end }}

{{/* Every node's address, separated by commas. */}}
{{- define "keylane.nodes" -}}
{{- range $ordinal := until (int .Values.replicas) -}}
{{ if $ordinal }},{{ end }}{{ include "keylane.name" $ }}-{{ $ordinal }}.{{ include "keylane.nodeDomain" $ }}:7420
{{- end }}
{{- end }}

{{- define "keylane.backupClaim" -}}
{{ .Values.backup.storage.existingClaim | default (printf "%s-backups" (include "keylane.name" .)) }}
{{- end }}

{{- define "keylane.labels" -}}
app.kubernetes.io/name: keylane
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* Selects the nodes' pods, and not those of the jobs. */}}
{{- define "keylane.nodeLabels" -}}
{{ include "keylane.labels" . }}
app.kubernetes.io/component: node
{{- end }}
