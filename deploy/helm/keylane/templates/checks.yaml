{{- /* Refuses values that the schema cannot judge, or cannot explain. This file renders nothing. */}}
{{- $name := include "keylane.name" . }}

{{- $missing := list }}
{{- if not .Values.image.repository }}
{{- $missing = append $missing "set image.repository to where you pushed the image that the Dockerfile builds" }}
{{- end }}
{{- if not .Values.tls.secretName }}
{{- $missing = append $missing (printf "set tls.secretName to a Secret with ca.crt, tls.key, and a tls.crt for %s and *.%s" (include "keylane.host" .) (include "keylane.nodeDomain" .)) }}
{{- end }}
{{- if not .Values.tokens.secretName }}
{{- $missing = append $missing "set tokens.secretName to a Secret with tokens.toml and admin.token" }}
{{- end }}
{{- if $missing }}
{{- fail (printf "values are missing (see docs/guides/kubernetes.md):\n- %s" (join "\n- " $missing)) }}
{{- end }}

{{- if not (regexMatch "^[a-z][a-z0-9-]{0,39}$" $name) }}
{{- fail (printf "choose another release name: %q must start with a letter, and have no dot and at most 40 characters" $name) }}
{{- end }}

{{- range $setting, $_ := .Values.settings }}
{{- if regexMatch "^(cluster|config|data|http|insecure|listen|tls-.*|tokens)$" $setting }}
{{- fail (printf "remove settings.%s: the chart sets the server's addresses, data directory, TLS and tokens" $setting) }}
{{- end }}
{{- end }}

{{- if .Values.serviceMonitor.enabled }}
{{- $token := dig "data" "metrics.token" "" (lookup "v1" "Secret" .Release.Namespace .Values.tokens.secretName) | b64dec }}
{{- if regexMatch "[\r\n]" $token }}
{{- fail (printf "remove the line break from metrics.token in the Secret %s: the Prometheus Operator would put it in a header, and every scrape would fail" .Values.tokens.secretName) }}
{{- end }}
{{- end }}

{{- $running := dig "spec" "replicas" 0 (lookup "apps/v1" "StatefulSet" .Release.Namespace $name) | int }}
{{- if .Values.restoreFrom }}
{{- if $running }}
{{- fail "restoreFrom is for a new installation: uninstall the release first (see docs/guides/kubernetes.md)" }}
{{- end }}
{{- /* Nodes with old volumes would carry on as a second cluster, beside the restored one. */}}
{{- range $ordinal := untilStep 1 9 1 }}
{{- $claim := printf "data-%s-%d" $name $ordinal }}
{{- if lookup "v1" "PersistentVolumeClaim" $.Release.Namespace $claim }}
{{- fail (printf "restoreFrom needs empty volumes, but the claim %s exists: delete the old nodes' claims, or restore under another release name" $claim) }}
{{- end }}
{{- end }}
{{- else if and (lt (int .Values.replicas) $running) (ne (int .Values.scaleDownTo) (int .Values.replicas)) }}
{{- fail (printf "lowering replicas from %d to %d can cost the cluster its majority: drain and remove the last nodes first (see docs/guides/kubernetes.md), and then also set scaleDownTo=%[2]d" $running (int .Values.replicas)) }}
{{- end }}
