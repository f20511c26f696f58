{{- with .Values.aliases }}
{{- /* No checksum ties the Pods to this: the routers read it again when it changes. JSON's strings are TOML's too. */}}
apiVersion: v1
kind: ConfigMap
{{ include "kvroute.metadata" (list $ "aliases") }}
data:
  aliases.toml: |
    [aliases]
    {{- range $name, $targets := . }}
    {{- if kindIs "string" $targets }}
    {{ toJson $name }} = {{ toJson $targets }}
    {{- else }}
    {{- $weights := list }}
    {{- $total := 0.0 }}
    {{- range $model, $weight := $targets }}
    {{- $weights = append $weights (printf "%s = %s" (toJson $model) (toJson $weight)) }}
    {{- $total = addf $total $weight }}
    {{- end }}
    {{- if not $total }}{{ fail (printf "aliases.%s needs a model with a weight above 0." $name) }}{{ end }}
    {{ toJson $name }} = { {{ join ", " $weights }} }
    {{- end }}
    {{- end }}
{{- end }}
