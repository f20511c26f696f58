{{- if not .Values.engines.service }}
{{- $workers := .Values.workers }}
{{- $isTorch := eq $workers.engine "torch" }}
{{- $args := list "worker" ($workers.model | default (ternary "" "builtin" $isTorch)) (printf "--engine=%s" $workers.engine)
      "--worker-metrics-host=::" "--worker-metrics-port=9400" (printf "--drain-timeout=%d" (int $workers.drainTimeout)) | compact }}
{{- /* Or a worker that cannot find the driver would hold a GPU and serve on the CPU. */}}
{{- $hasGpu := false }}
{{- range $resource, $count := dig "resources" "limits" dict $workers }}
{{- $hasGpu = or $hasGpu (and (hasPrefix "nvidia.com/" $resource) (gt (int $count) 0)) }}
{{- end }}
{{- if and $isTorch $hasGpu (not (regexMatch "--devices|KVROUTE_DEVICES" (toJson (list $workers.args $workers.env)))) }}
{{- $args = append $args "--devices=cuda" }}
{{- end }}
{{- $env := list }}
{{- if include "kvroute.transfersBlocks" . }}
{{- $env = list (dict "name" "KVROUTE_ADVERTISE_HOST" "valueFrom" (dict "fieldRef" (dict "fieldPath" "status.podIP"))) }}
{{- end }}
{{- include "kvroute.deployment" (dict "root" . "component" "worker" "values" $workers
      "image" (ternary .Values.image.worker .Values.image.router $isTorch) "args" $args "env" $env "port" 9400
      "drainSeconds" $workers.drainTimeout "isScaled" .Values.autoscaling.enabled) }}
{{- end }}
