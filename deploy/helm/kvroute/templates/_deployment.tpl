{{/*
The Deployment and the disruption budget of routers, sidecars or workers. It takes a dictionary:
root, component, values (that component's), image, args, env, port, drainSeconds, and optionally
hasToken (it calls the API server) and isScaled (an autoscaler sets its replicas).
*/}}
{{- define "kvroute.deployment" -}}
{{- $root := .root -}}
{{- $all := $root.Values -}}
{{- $self := list $root .component -}}
{{- $name := include "kvroute.name" $root -}}
{{- $isRouter := eq .component "router" -}}
apiVersion: apps/v1
kind: Deployment
{{ include "kvroute.metadata" $self }}
spec:
  {{- if not .isScaled }}
  replicas: {{ .values.replicas }}
  {{- end }}
  strategy:
    rollingUpdate:
      maxSurge: 1
      # A worker may hold the only GPU that its successor could use.
      maxUnavailable: {{ if and (eq .component "worker") (eq $all.workers.engine "torch") }}1{{ else }}0{{ end }}
  selector:
    matchLabels:
      {{- include "kvroute.selector" $self | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "kvroute.labels" $self | nindent 8 }}
        {{- with .values.podLabels }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      annotations:
        # Variables are read once, so a change of NATS must replace the Pods.
        checksum/nats: {{ $all.nats.url | sha256sum | quote }}
        {{- with .values.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      {{- include "kvroute.podSpec" (list $root .values) | nindent 6 }}
      {{- if .hasToken }}
      serviceAccountName: {{ $name }}-{{ .component }}
      {{- end }}
      automountServiceAccountToken: {{ .hasToken | default false }}
      terminationGracePeriodSeconds: {{ add .drainSeconds 10 }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "kvroute.selector" $self | nindent 14 }}
      containers:
        - name: {{ .component }}
          image: {{ include "kvroute.image" (list $root .image) }}
          imagePullPolicy: {{ $all.image.pullPolicy }}
          args: {{ concat .args .values.args | toStrings | toJson }}
          env:
            - name: KVROUTE_NATS
              valueFrom:
                secretKeyRef: {name: {{ $all.nats.secret | default (printf "%s-nats" $name) | quote }}, key: url}
            # Releases that share a NATS stay apart.
            - {name: KVROUTE_NAMESPACE, value: {{ printf "%s_%s" $root.Release.Namespace $root.Release.Name | quote }}}
            - {name: HOME, value: /tmp}
            {{- if and $all.engines.service $all.engines.apiKeySecret }}
            - name: KVROUTE_ENGINE_API_KEY
              valueFrom:
                secretKeyRef: {name: {{ $all.engines.apiKeySecret | quote }}, key: api-key}
            {{- end }}
            {{- if and $all.hfTokenSecret (not $isRouter) }}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: {{ $all.hfTokenSecret | quote }}, key: token}
            {{- end }}
            {{- range concat .env .values.env }}
            - {{ toJson . }}
            {{- end }}
          ports:
            - {name: http, containerPort: {{ .port }}}
          # /health also fails while NATS or the engines are away, which no restart would mend.
          startupProbe:
            httpGet: {path: /live, port: http}
            periodSeconds: 2
            failureThreshold: 150
          livenessProbe:
            httpGet: {path: /live, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
          resources: {{ toJson .values.resources }}
          {{- include "kvroute.containerSecurity" . | nindent 10 }}
          {{- $mounts := .values.volumeMounts }}
          {{- $hasModels := false }}
          {{- range $mounts }}{{ $hasModels = or $hasModels (eq .mountPath "/models") }}{{ end }}
          volumeMounts:
            - {name: kvroute-tmp, mountPath: /tmp}
            {{- if $isRouter }}
            - {name: kvroute-keys, mountPath: /secrets/keys, readOnly: true}
            {{- else if not $hasModels }}
            - {name: kvroute-models, mountPath: /models}
            {{- end }}
            {{- range $mounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - {name: kvroute-tmp, emptyDir: {}}
        {{- if $isRouter }}
        - name: kvroute-keys
          secret: {secretName: {{ include "kvroute.keysSecret" $root | quote }}, defaultMode: 0440}
        {{- else if not $hasModels }}
        - {name: kvroute-models, emptyDir: {}}
        {{- end }}
        {{- range .values.volumes }}
        - {{ toJson . }}
        {{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
{{ include "kvroute.metadata" $self }}
spec:
  maxUnavailable: 1
  # With no engine no Pod is ready, and that must not hold up a node's drain.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "kvroute.selector" $self | nindent 6 }}
{{- end }}
