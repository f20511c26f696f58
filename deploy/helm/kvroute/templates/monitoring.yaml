{{- if .Values.serviceMonitor.enabled }}
{{- $workers := include "kvroute.workerComponent" . }}
apiVersion: v1
kind: Service
{{ include "kvroute.metadata" (list . $workers) }}
spec:
  clusterIP: None
  ports:
    - {name: http, port: 9400, targetPort: http}
  selector:
    {{- include "kvroute.selector" (list . $workers) | nindent 4 }}
{{- range $component, $job := dict "router" "kvroute-router" $workers "kvroute-worker" }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
{{ include "kvroute.metadata" (list $ $component) }}
    {{- with $.Values.serviceMonitor.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  selector:
    matchLabels:
      {{- include "kvroute.selector" (list $ $component) | nindent 6 }}
  endpoints:
    - port: http
      interval: {{ $.Values.serviceMonitor.interval }}
      {{- if eq $component "router" }}
      authorization:
        credentials: {name: {{ include "kvroute.keysSecret" $ | quote }}, key: {{ $.Values.keys.metricsEntry | default "metrics.key" | quote }}}
      {{- end }}
      # The alerts know the jobs by these names.
      relabelings:
        - {action: replace, targetLabel: job, replacement: {{ $job }}}
{{- end }}
{{- end }}
{{- if .Values.alerts.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
{{ include "kvroute.metadata" (list . "alerts") }}
    {{- with .Values.alerts.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  {{- .Files.Get "alerts.yaml" | nindent 2 }}
{{- end }}
