{{- $router := .Values.router }}
{{- $args := list "router" "--http-host=::" "--http-port=8000" "--api-keys=/secrets/keys/keys.toml"
      (printf "--drain-delay=%d" (int $router.drainDelay)) (printf "--drain-timeout=%d" (int $router.drainTimeout)) }}
{{- /* For `kubectl exec ... kvroute status`. */}}
{{- $env := list (dict "name" "API_KEY_FILE" "value" "/secrets/keys/admin.key") (dict "name" "KVROUTE_URL" "value" "http://127.0.0.1:8000") }}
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
