{{- if not .Values.engines.service }}
{{- $workers := .Values.workers }}
{{- $isTorch := eq $workers.engine "torch" }}
{{- $args := list "worker" ($workers.model | default (ternary "" "builtin" $isTorch)) (printf "--engine=%s" $workers.engine)
      "--worker-metrics-host=0.0.0.0" "--worker-metrics-port=9400" (printf "--drain-timeout=%d" (int $workers.drainTimeout)) | compact }}
{{- $env := list (dict "name" "KVROUTE_ADVERTISE_HOST" "valueFrom" (dict "fieldRef" (dict "fieldPath" "status.podIP"))) }}
{{- include "kvroute.deployment" (dict "root" . "component" "worker" "values" $workers
      "image" (ternary .Values.image.worker .Values.image.router $isTorch) "args" $args "env" $env "port" 9400
      "drainSeconds" $workers.drainTimeout "isScaled" .Values.autoscaling.enabled) }}
{{- end }}
