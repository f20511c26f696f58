{{- $self := list . "nats" }}
{{- $name := printf "%s-nats" (include "kvroute.name" .) }}
{{- if and .Values.nats.url .Values.nats.secret }}
{{- fail "Give nats.url or nats.secret, not both." }}
{{- end }}
{{- if .Values.nats.url }}
apiVersion: v1
kind: Secret
{{ include "kvroute.metadata" $self }}
data:
  url: {{ .Values.nats.url | b64enc }}
{{- else if include "kvroute.runsNats" . }}
apiVersion: apps/v1
kind: Deployment
{{ include "kvroute.metadata" $self }}
spec:
  replicas: 1
  # Two servers that are no cluster would split the fleet.
  strategy: {type: Recreate}
  selector:
    matchLabels:
      {{- include "kvroute.selector" $self | nindent 6 }}
  template:
    metadata:
      # Without the version, so that an upgrade of kvroute leaves NATS running.
      labels:
        {{- include "kvroute.selector" $self | nindent 8 }}
    spec:
      {{- include "kvroute.podSpec" (list . .Values.nats) | nindent 6 }}
      automountServiceAccountToken: false
      containers:
        - name: nats
          image: {{ .Values.nats.image | quote }}
          command: [nats-server, --config, /secrets/nats/nats.conf]
          ports:
            - {name: client, containerPort: 4222}
          # It has no monitoring port, which would ask for no key and can show the clients' token.
          livenessProbe:
            tcpSocket: {port: client}
            timeoutSeconds: 5
          readinessProbe:
            tcpSocket: {port: client}
            periodSeconds: 2
            timeoutSeconds: 5
          resources: {{ toJson .Values.nats.resources }}
          {{- include "kvroute.containerSecurity" . | nindent 10 }}
          volumeMounts:
            - {name: config, mountPath: /secrets/nats, readOnly: true}
      volumes:
        - name: config
          secret: {secretName: {{ $name }}, defaultMode: 0440}
---
apiVersion: v1
kind: Service
{{ include "kvroute.metadata" $self }}
spec:
  ports:
    - {name: client, port: 4222, targetPort: client}
  selector:
    {{- include "kvroute.selector" $self | nindent 4 }}
{{- end }}
