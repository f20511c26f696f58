{{- if .Values.autoscaling.enabled }}
{{- $scaling := .Values.autoscaling }}
{{- $name := include "kvroute.name" . }}
{{- $target := printf "%s-worker" $name }}
{{- $namespace := .Release.Namespace }}
{{- if .Values.engines.service }}
{{- $target = required "Set autoscaling.deployment to the name of the engines' Deployment." $scaling.deployment }}
{{- $namespace = include "kvroute.enginesNamespace" . }}
{{- end }}
{{- if gt (int $scaling.minReplicas) (int $scaling.maxReplicas) }}
{{- fail "autoscaling.minReplicas is above autoscaling.maxReplicas." }}
{{- end }}
{{- if eq $scaling.kind "keda" }}
{{- $labels := printf "namespace=%q,service=\"%s-router\",role=\"decode\"" .Release.Namespace $name }}
{{- if $scaling.model }}{{ $labels = printf "%s,model=%q" $labels $scaling.model }}{{ end }}
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
{{ include "kvroute.metadata" (list . "autoscaler" $namespace) }}
spec:
  scaleTargetRef: {name: {{ $target | quote }}}
  minReplicaCount: {{ $scaling.minReplicas }}
  maxReplicaCount: {{ $scaling.maxReplicas }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleDown: {stabilizationWindowSeconds: {{ $scaling.scaleDownAfter }}}
  triggers:
    - type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: {{ required "Set autoscaling.prometheusUrl, from which KEDA reads the demand." $scaling.prometheusUrl | quote }}
        # Each router gives the whole fleet's need, so they are not added up.
        query: {{ printf "max(kvroute_router_workers_needed{%s})" $labels | quote }}
        threshold: "1"
        # Routers that cannot be scraped must not read as no demand.
        ignoreNullValues: "false"
{{- else }}
{{- if $scaling.model }}
{{- fail "A label selector cannot hold every model's name. Choose the model in the adapter's query, and remove autoscaling.model." }}
{{- end }}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
{{ include "kvroute.metadata" (list . "autoscaler" $namespace) }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ $target | quote }}}
  minReplicas: {{ $scaling.minReplicas }}
  maxReplicas: {{ $scaling.maxReplicas }}
  behavior:
    scaleDown: {stabilizationWindowSeconds: {{ $scaling.scaleDownAfter }}}
  metrics:
    # Kubernetes adds up the series that it gets, so the adapter must give the routers' maximum.
    - type: External
      external:
        metric:
          name: kvroute_router_workers_needed
          selector:
            matchLabels: {service: {{ $name }}-router, role: decode}
        target: {type: AverageValue, averageValue: "1"}
{{- end }}
{{- end }}
