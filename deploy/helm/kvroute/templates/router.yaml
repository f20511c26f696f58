{{- $router := .Values.router }}
{{- $args := list "router" "--http-host=0.0.0.0" "--http-port=8000" "--api-keys=/secrets/keys/keys.toml"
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
{{- if not .Values.keys.secret }}
{{- $key := include "kvroute.lastingSecret" (list . "keys" "admin.key") }}
---
apiVersion: v1
kind: Secret
{{ include "kvroute.metadata" (list . "keys") }}
data:
  admin.key: {{ $key | b64enc }}
  keys.toml: {{ printf "[[keys]]\nkey = %q\ntenant = \"admin\"\nadmin = true\n" $key | b64enc }}
{{- end }}
