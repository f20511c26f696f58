{{- $prefill := dig "prefill" "service" "" .Values.engines }}
{{- if and $prefill (or (not .Values.engines.service) (eq $prefill .Values.engines.service)) }}
{{- fail "engines.prefill.service needs another Service in engines.service, of the engines that decode." }}
{{- end }}
{{- if and $prefill (eq .Values.engines.kind "openai") }}
{{- fail "engines.prefill.service needs an engines.kind of vllm or sglang." }}
{{- end }}
{{- if .Values.engines.service }}
{{- $engines := .Values.engines }}
{{- $namespace := include "kvroute.enginesNamespace" . }}
{{- $role := list . "sidecar" $namespace }}
{{- $args := list "worker" (printf "--engine=%s" $engines.kind)
      (printf "--engine-discovery=k8s:%s/%s:%v" $namespace $engines.service $engines.port)
      "--worker-metrics-host=::" "--worker-metrics-port=9400" (printf "--drain-timeout=%d" (int .Values.sidecar.drainTimeout)) }}
{{- if $prefill }}
{{- $args = append $args (printf "--prefill-discovery=k8s:%s/%s:%v" $namespace $prefill ($engines.prefill.port | default $engines.port)) }}
{{- end }}
{{- $values := deepCopy .Values.sidecar }}
{{- $count := max ($engines.count | default 0) (ternary .Values.autoscaling.maxReplicas 0 .Values.autoscaling.enabled) }}
{{- $each := int ($values.enginesEach | default 200) }}
{{- if gt $count $each }}
{{- /* Two follow each engine, and one more lets any of them be away. */}}
{{- $_ := set $values "replicas" (max $values.replicas (add1 (int (ceil (divf (mul 2 $count) $each))))) }}
{{- end }}
{{- $followed := div (mul 2 $count) (max 2 (sub $values.replicas 1)) }}
{{- $requests := dict "cpu" (printf "%dm" (mul 5 $followed | max 250 | min 1000))
      "memory" (printf "%dMi" (mul 15 $followed | max 512 | min 4096)) }}
{{- $_ := set $values "resources" (merge ($values.resources | default dict) (dict "requests" $requests)) }}
{{- include "kvroute.deployment" (dict "root" . "component" "sidecar" "values" $values "image" .Values.image.router
      "args" $args "env" list "port" 9400 "drainSeconds" .Values.sidecar.drainTimeout "hasToken" true) }}
---
apiVersion: v1
kind: ServiceAccount
{{ include "kvroute.metadata" (list . "sidecar") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
{{ include "kvroute.metadata" $role }}
rules:
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch]}
  {{- if $engines.deletionCost }}
  - {apiGroups: [""], resources: [pods], verbs: [patch]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
{{ include "kvroute.metadata" $role }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ include "kvroute.objectName" $role }}}
subjects:
  - {kind: ServiceAccount, name: {{ include "kvroute.name" . }}-sidecar, namespace: {{ .Release.Namespace | quote }}}
{{- end }}
