{{- if .Values.networkPolicy.enabled }}
{{- $policy := .Values.networkPolicy }}
{{- $workers := include "kvroute.workerComponent" . }}
{{- if and .Values.serviceMonitor.enabled $policy.clients (not $policy.scrapers) }}
{{- fail "networkPolicy.clients would shut Prometheus out of the routers. Name it in networkPolicy.scrapers." }}
{{- end }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
{{ include "kvroute.metadata" (list . "router") }}
spec:
  podSelector:
    matchLabels:
      {{- include "kvroute.selector" (list . "router") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from: {{ toJson (ternary list (concat $policy.clients $policy.scrapers) (empty $policy.clients)) }}
      ports: [{port: http}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
{{ include "kvroute.metadata" (list . $workers) }}
spec:
  podSelector:
    matchLabels:
      {{- include "kvroute.selector" (list . $workers) | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from: {{ toJson $policy.scrapers }}
      ports: [{port: http}]
    {{- if eq $workers "worker" }}
    # Workers fetch KV blocks from each other, on any port.
    - from:
        - podSelector:
            matchLabels:
              {{- include "kvroute.selector" (list . $workers) | nindent 14 }}
    {{- end }}
{{- if include "kvroute.runsNats" . }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
{{ include "kvroute.metadata" (list . "nats") }}
spec:
  podSelector:
    matchLabels:
      {{- include "kvroute.selector" (list . "nats") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: kvroute
              app.kubernetes.io/instance: {{ .Release.Name | quote }}
      ports: [{port: client}]
{{- end }}
{{- end }}
