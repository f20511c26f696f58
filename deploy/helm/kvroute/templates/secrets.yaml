{{- /* The Secrets that the chart makes, once. In each, @RANDOM@ stands for a random text of its own,
and @METRICS@ for a digest of that, which gives no way back to it. */}}
{{- $name := include "kvroute.name" . }}
{{- $secrets := dict }}
{{- if not .Values.keys.secret }}
{{- $_ := set $secrets "keys" (dict "admin.key" "@RANDOM@" "metrics.key" "@METRICS@" "keys.toml" (print
      "[[keys]]\nkey = \"@RANDOM@\"\ntenant = \"admin\"\nadmin = true\n"
      "\n[[keys]]\nkey = \"@METRICS@\"\ntenant = \"prometheus\"\nmetrics = true\nmodels = []\n")) }}
{{- end }}
{{- if include "kvroute.runsNats" . }}
{{- /* max_pending has room for two of kvroute's largest messages, before a slow reader is cut off. */}}
{{- $_ := set $secrets "nats" (dict "token" "@RANDOM@" "url" (printf "nats://@RANDOM@@%s-nats:4222" $name)
      "nats.conf" "port: 4222\nmax_pending: 256MB\nauthorization {token: \"@RANDOM@\"}\n") }}
{{- end }}

{{- /* Even an empty list comes back as an object, so this fails only where the chart is rendered with no cluster. */}}
{{- if and $secrets (lookup "v1" "Secret" .Release.Namespace "" | empty | not) }}
{{- range $component, $entries := $secrets }}
{{- $held := lookup "v1" "Secret" $.Release.Namespace (printf "%s-%s" $name $component) }}
{{- $random := dig "data" (ternary "admin.key" "token" (eq $component "keys")) "" $held | b64dec | default (randAlphaNum 40) }}
---
apiVersion: v1
kind: Secret
{{ include "kvroute.metadata" (list $ $component) }}
data:
  {{- range $key, $text := $entries }}
  {{ $key }}: {{ replace "@RANDOM@" $random $text | replace "@METRICS@" (print "metrics " $random | sha256sum) | b64enc }}
  {{- end }}
{{- end }}

{{- else if $secrets }}
{{- /* Argo CD and the like could not read a secret back, and would make a new one at each render. A Job makes them. */}}
{{- $self := list . "secrets" }}
{{- $hook := dict "helm.sh/hook" "pre-install,pre-upgrade" "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded" }}
---
apiVersion: v1
kind: ServiceAccount
{{ include "kvroute.metadata" $self }}
  annotations: {{ toJson $hook }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
{{ include "kvroute.metadata" $self }}
  annotations: {{ toJson $hook }}
rules:
  - {apiGroups: [""], resources: [secrets], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
{{ include "kvroute.metadata" $self }}
  annotations: {{ toJson $hook }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}-secrets}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}-secrets, namespace: {{ .Release.Namespace | quote }}}
---
apiVersion: batch/v1
kind: Job
{{ include "kvroute.metadata" $self }}
  annotations: {{ merge (dict "helm.sh/hook-weight" "1") $hook | toJson }}
spec:
  # For tools that know no hooks: a Job cannot be changed, so it must be gone by the next upgrade.
  ttlSecondsAfterFinished: 60
  template:
    metadata:
      labels:
        {{- include "kvroute.labels" $self | nindent 8 }}
        # A mesh's proxy would keep the Job from ending.
        sidecar.istio.io/inject: "false"
    spec:
      {{- include "kvroute.podSpec" (list . (omit .Values.router "affinity")) | nindent 6 }}
      serviceAccountName: {{ $name }}-secrets
      restartPolicy: OnFailure
      containers:
        - name: secrets
          image: {{ include "kvroute.image" (list . .Values.image.router) }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [create-secrets]
          args: {{ list .Release.Namespace $name (toJson $secrets) | toJson }}
          resources:
            requests: {cpu: 50m, memory: 64Mi}
            limits: {memory: 256Mi}
          {{- include "kvroute.containerSecurity" . | nindent 10 }}
{{- end }}
