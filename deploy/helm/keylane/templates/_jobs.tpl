{{/*
The pod of a job that runs scripts/SCRIPT.sh as the cluster's admin. It takes a dict:
  root    the chart's context
  script  the script's name
  env     more variables, by name
  claims  the claims to mount, by the name of their folder in /
*/}}
{{- define "keylane.jobPod" -}}
{{- $values := .root.Values -}}
metadata:
  labels:
    {{- include "keylane.labels" .root | nindent 4 }}
    app.kubernetes.io/component: {{ .script }}
spec:
  {{- include "keylane.pod" .root | nindent 2 }}
  restartPolicy: Never
  containers:
    - name: {{ .script }}
      {{- include "keylane.container" .root | nindent 6 }}
      command:
        - sh
        - -c
        - | {{- .root.Files.Get (printf "scripts/%s.sh" .script) | trim | nindent 10 }}
      env:
        - {name: KEYLANE_SERVER, value: "{{ include "keylane.host" .root }}:7420"}
        - {name: KEYLANE_TLS_CA, value: /etc/keylane/ca.crt}
        - {name: KEYLANE_ACCESS_TOKEN_FILE, value: /etc/keylane/admin.token}
        {{- range $name, $value := .env }}
        - {name: {{ $name }}, value: {{ include "keylane.text" $value | quote }}}
        {{- end }}
      resources: {{- toYaml $values.jobResources | nindent 8 }}
      volumeMounts:
        - {name: secrets, mountPath: /etc/keylane, readOnly: true}
        {{- range $folder, $_ := .claims }}
        - {name: {{ $folder }}, mountPath: /{{ $folder }}}
        {{- end }}
  volumes:
    - name: secrets
      projected:
        defaultMode: 0440
        sources:
          - secret:
              name: {{ quote $values.tls.secretName }}
              items: [{key: ca.crt, path: ca.crt}]
          - secret:
              name: {{ quote $values.tokens.secretName }}
              items: [{key: admin.token, path: admin.token}]
    {{- range $folder, $claim := .claims }}
    - name: {{ $folder }}
      persistentVolumeClaim: {claimName: {{ quote $claim }}}
    {{- end }}
{{- end }}

{{/*
A Job, from a dict of `root`, `name` and `spec`. Kubernetes refuses to change a Job, so its name ends with a hash of its
spec. It is not a Helm hook, because `helm --wait` would then wait for the nodes and volumes that wait for the Job.
*/}}
{{- define "keylane.job" -}}
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ include "keylane.name" .root }}-{{ .name }}-{{ sha256sum .spec | trunc 8 }}
  labels:
    {{- include "keylane.labels" .root | nindent 4 }}
    app.kubernetes.io/component: {{ .name }}
spec: {{- .spec | nindent 2 }}
{{- end }}
