{{- with .Values.httpRoute }}
{{- if .enabled }}
{{- if not .parentRefs }}{{ fail "httpRoute.enabled needs httpRoute.parentRefs, which name the Gateway." }}{{ end }}
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
{{ include "kvroute.metadata" (list $ "router") }}
spec:
  parentRefs: {{ toJson .parentRefs }}
  {{- with .hostnames }}
  hostnames: {{ toJson . }}
  {{- end }}
  rules:
    - matches:
        - path: {type: PathPrefix, value: /}
      backendRefs:
        - {name: {{ include "kvroute.name" $ }}-router, port: {{ $.Values.router.service.port }}}
      {{- with .timeout }}
      timeouts: {request: {{ quote . }}}
      {{- end }}
{{- end }}
{{- end }}
