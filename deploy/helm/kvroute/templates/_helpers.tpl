{{/* What the names of the release's objects begin with. It leaves room for KEDA's keda-hpa-NAME-autoscaler in 63. */}}
{{- define "kvroute.name" -}}
{{- $name := ternary .Release.Name (printf "%s-kvroute" .Release.Name) (contains "kvroute" .Release.Name) -}}
{{- $name | trunc 43 | trimSuffix "-" -}}
{{- end }}

{{/* The next two take a list: the root, and a component's name. */}}
{{- define "kvroute.selector" -}}
app.kubernetes.io/name: kvroute
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "kvroute.labels" -}}
{{- $root := first . -}}
{{ include "kvroute.selector" . }}
app.kubernetes.io/version: {{ $root.Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ $root.Release.Service }}
{{- end }}

{{/* The next two take the same, and optionally a namespace. Releases of one name may share another namespace. */}}
{{- define "kvroute.objectName" -}}
{{- $root := first . -}}
{{- $name := include "kvroute.name" $root -}}
{{- if and (eq (len .) 3) (ne (last .) $root.Release.Namespace) -}}
{{- $name = printf "%s-%s" (trunc 34 $name) (printf "%s/%s" $root.Release.Namespace $name | sha256sum | trunc 8) -}}
{{- end -}}
{{ $name }}-{{ index . 1 }}
{{- end }}

{{/* Labels may be added below it. */}}
{{- define "kvroute.metadata" -}}
{{- $root := first . -}}
metadata:
  name: {{ include "kvroute.objectName" . }}
  namespace: {{ ternary (last .) $root.Release.Namespace (eq (len .) 3) | quote }}
  labels:
    {{- include "kvroute.labels" (list $root (index . 1)) | nindent 4 }}
{{- end }}

{{- define "kvroute.workerComponent" -}}
{{ ternary "worker" "sidecar" (empty .Values.engines.service) }}
{{- end }}

{{- define "kvroute.enginesNamespace" -}}
{{ .Values.engines.namespace | default .Release.Namespace }}
{{- end }}

{{- define "kvroute.keysSecret" -}}
{{ .Values.keys.secret | default (printf "%s-keys" (include "kvroute.name" .)) }}
{{- end }}

{{/* Empty if NATS is the user's own. */}}
{{- define "kvroute.runsNats" -}}
{{ if not (or .Values.nats.url .Values.nats.secret) }}true{{ end }}
{{- end }}

{{/* The image's full name. It takes a list: the root, and the short name. */}}
{{- define "kvroute.image" -}}
{{- $root := first . -}}
{{- $image := $root.Values.image -}}
{{ printf "%s:%s" (list $image.registry (last .) | compact | join "/") ($image.tag | default $root.Chart.AppVersion) | quote }}
{{- end }}

{{/* Empty unless the flags or variables ask for a split or for pulls, in which workers send each other KV blocks. */}}
{{- define "kvroute.transfersBlocks" -}}
{{- $given := list .Values.router.args .Values.router.env .Values.workers.args .Values.workers.env | toJson -}}
{{- $asks := regexMatch `(?i)("--|kvroute_)(router.peer.pull|disaggregation.mode|advertise.host)` $given -}}
{{ if and $asks (not .Values.engines.service) }}true{{ end }}
{{- end }}

{{/* What the spec of every Pod has. It takes a list: the root, and a component's values. */}}
{{- define "kvroute.podSpec" -}}
{{- $all := (first .).Values -}}
# Or a Service named like a setting would put its address into that setting's variable.
enableServiceLinks: false
securityContext: {{ toJson $all.podSecurityContext }}
{{- with $all.image.pullSecrets }}
imagePullSecrets: {{ toJson . }}
{{- end }}
{{- range $field, $value := pick (last .) "nodeSelector" "tolerations" "affinity" "priorityClassName" "runtimeClassName" }}
{{- if $value }}
{{ $field }}: {{ toJson $value }}
{{- end }}
{{- end }}
{{- end }}

{{/* What the restricted Pod Security level asks of a container, and a read-only root. */}}
{{- define "kvroute.containerSecurity" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}
