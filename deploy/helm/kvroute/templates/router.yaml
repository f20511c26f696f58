{{- $router := deepCopy .Values.router }}
{{- $args := list "router" "--http-host=::" "--http-port=8000" "--api-keys=/secrets/keys/keys.toml"
      (printf "--drain-delay=%d" (int $router.drainDelay)) (printf "--drain-timeout=%d" (int $router.drainTimeout)) }}
{{- /* For `kubectl exec ... kvroute status`. */}}
{{- $env := list (dict "name" "API_KEY_FILE" "value" "/secrets/keys/admin.key") (dict "name" "KVROUTE_URL" "value" "http://127.0.0.1:8000") }}
{{- $volumes := list }}
{{- $mounts := list }}
{{- if .Values.aliases }}
{{- $args = append $args "--model-aliases=/aliases/aliases.toml" }}
{{- $volumes = append $volumes (dict "name" "kvroute-aliases" "configMap" (dict "name" (printf "%s-aliases" (include "kvroute.name" .)))) }}
{{- $mounts = append $mounts (dict "name" "kvroute-aliases" "mountPath" "/aliases" "readOnly" true) }}
{{- end }}
{{- with dig "usageLog" "claim" "" .Values.AsMap }}
{{- $args = append $args "--usage-log=/usage/$(POD_NAME).jsonl" }}
{{- $env = append $env (dict "name" "POD_NAME" "valueFrom" (dict "fieldRef" (dict "fieldPath" "metadata.name"))) }}
{{- $volumes = append $volumes (dict "name" "kvroute-usage" "persistentVolumeClaim" (dict "claimName" .)) }}
{{- $mounts = append $mounts (dict "name" "kvroute-usage" "mountPath" "/usage") }}
{{- end }}
{{- $_ := set $router "volumes" (concat $volumes $router.volumes) }}
{{- $_ = set $router "volumeMounts" (concat $mounts $router.volumeMounts) }}
{{- include "kvroute.deployment" (dict "root" . "component" "router" "values" $router "image" .Values.image.router
      "args" $args "env" $env "port" 8000 "drainSeconds" (add $router.drainDelay $router.drainTimeout)) }}
---
apiVersion: v1
kind: Service
{{ include "kvroute.metadata" (list . "router") }}
  annotations: {{ toJson $router.service.annotations }}
spec:
  type: {{ $router.service.type }}
  ports:
    - {name: http, port: {{ $router.service.port }}, targetPort: http}
  selector:
    {{- include "kvroute.selector" (list . "router") | nindent 4 }}
