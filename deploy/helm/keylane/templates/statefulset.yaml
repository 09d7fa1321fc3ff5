apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ include "keylane.name" . }}
  labels: {{- include "keylane.nodeLabels" . | nindent 4 }}
spec:
  serviceName: {{ include "keylane.name" . }}-nodes
  replicas: {{ if .Values.restoreFrom }}0{{ else }}{{ int .Values.replicas }}{{ end }}
  # No node is ready until a majority runs, so all start at once. An update still replaces one at a time.
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- include "keylane.nodeLabels" . | nindent 6 }}
  template:
    metadata:
      labels: {{- merge (include "keylane.nodeLabels" . | fromYaml) (.Values.podLabels | default dict) | toYaml | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      {{- include "keylane.pod" . | nindent 6 }}
      terminationGracePeriodSeconds: {{ add .Values.shutdownDelaySeconds 60 }}
      affinity:
        podAntiAffinity:
          {{- $nodes := dict "matchLabels" (include "keylane.nodeLabels" . | fromYaml) | toJson }}
          {{- if eq .Values.antiAffinity "required" }}
          requiredDuringSchedulingIgnoredDuringExecution:
            - {topologyKey: kubernetes.io/hostname, labelSelector: {{ $nodes }}}
          {{- end }}
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm: {topologyKey: topology.kubernetes.io/zone, labelSelector: {{ $nodes }}}
            {{- if eq .Values.antiAffinity "preferred" }}
            - weight: 100
              podAffinityTerm: {topologyKey: kubernetes.io/hostname, labelSelector: {{ $nodes }}}
            {{- end }}
      containers:
        - name: keylane
          {{- include "keylane.container" . | nindent 10 }}
          command: [keylane, serve]
          args:
            # A folder of the volume, so that the server owns it.
            - --data=/data/keylane
            - --listen={{ .Values.listenHost }}:7420
            - --http={{ .Values.listenHost }}:9420
            - --cluster={{ include "keylane.nodes" . }}
            - --tls-cert=/etc/keylane/tls.crt
            - --tls-key=/etc/keylane/tls.key
            - --tls-cluster-ca=/etc/keylane/ca.crt
            - --tokens=/etc/keylane/tokens.toml
          env:
            - name: POD_NAME
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
            # For the readiness probe, and for commands that an operator runs in the pod.
            - {name: KEYLANE_SERVER, value: "$(POD_NAME).{{ include "keylane.nodeDomain" . }}:7420"}
            - {name: KEYLANE_TLS_CA, value: /etc/keylane/ca.crt}
            {{- range $name, $value := .Values.settings }}
            - {name: KEYLANE_SERVE_{{ $name | upper | replace "-" "_" }}, value: {{ include "keylane.text" $value | quote }}}
            {{- end }}
          ports:
            - {name: grpc, containerPort: 7420}
            - {name: http, containerPort: 9420}
          startupProbe:
            httpGet: {scheme: HTTPS, port: http, path: /livez}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: {{ div .Values.startupSeconds 2 }}
          livenessProbe:
            httpGet: {scheme: HTTPS, port: http, path: /livez}
            timeoutSeconds: 5
            failureThreshold: 6
          # Not /readyz, which also passes while a node waits for DNS. An update would then stop the next node too soon.
          readinessProbe:
            exec:
              command: [keylane, health]
            periodSeconds: 2
            timeoutSeconds: 5
          {{- with int .Values.shutdownDelaySeconds }}
          # The node keeps serving until the Service has stopped sending it new connections.
          lifecycle:
            preStop:
              sleep: {seconds: {{ . }}}
          {{- end }}
          resources: {{- toYaml .Values.resources | nindent 12 }}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: secrets, mountPath: /etc/keylane, readOnly: true}
      volumes:
        - name: secrets
          projected:
            defaultMode: 0440
            sources:
              - secret:
                  name: {{ quote .Values.tls.secretName }}
                  items:
                    - {key: tls.crt, path: tls.crt}
                    - {key: tls.key, path: tls.key}
                    - {key: ca.crt, path: ca.crt}
              - secret:
                  name: {{ quote .Values.tokens.secretName }}
                  items:
                    - {key: tokens.toml, path: tokens.toml}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec: {{- include "keylane.claim" .Values.storage | nindent 8 }}
