{{- $policy := .Values.networkPolicy }}
{{- $workers := include "kvroute.workerComponent" . }}
{{- $transfersBlocks := include "kvroute.transfersBlocks" . }}
{{- if $policy.enabled }}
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
{{- end }}
{{- if or $policy.enabled $transfersBlocks }}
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
    {{- if $transfersBlocks }}
    # Workers fetch KV blocks from each other, on any port. A split has its two roles in two releases.
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: kvroute, app.kubernetes.io/component: worker}
    {{- end }}
{{- end }}
{{- if and $policy.enabled (include "kvroute.runsNats" .) }}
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
{{- with dig "engines" "podLabels" dict $policy }}
{{- $_ := required "networkPolicy.engines is for the Pods of engines.service, so set that." $.Values.engines.service }}
{{- $port := int $.Values.engines.port | default "" | required "networkPolicy.engines needs engines.port as a number." }}
{{- $ports := list (dict "port" $port) }}
{{- with dig "prefill" "port" "" $.Values.engines }}
{{- $own := int . | default "" | required "networkPolicy.engines needs engines.prefill.port as a number." }}
{{- $ports = append $ports (dict "port" $own) | uniq }}
{{- end }}
{{- $ours := dict "matchLabels" (dict "kubernetes.io/metadata.name" $.Release.Namespace) }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
{{ include "kvroute.metadata" (list $ "engines" (include "kvroute.enginesNamespace" $)) }}
spec:
  podSelector: {matchLabels: {{ toJson . }}}
  policyTypes: [Ingress]
  ingress:
    # On any port, since an engine may choose those of its events, its transfers and its ranks on other Pods.
    - from:
        - podSelector: {matchLabels: {{ toJson . }}}
        - namespaceSelector: {{ toJson $ours }}
          podSelector:
            matchLabels:
              {{- include "kvroute.selector" (list $ "sidecar") | nindent 14 }}
    - from:
        - namespaceSelector: {{ toJson $ours }}
          podSelector:
            matchLabels:
              {{- include "kvroute.selector" (list $ "router") | nindent 14 }}
        {{- range $policy.engines.clients }}
        - {{ toJson . }}
        {{- end }}
      ports: {{ toJson $ports }}
{{- end }}
