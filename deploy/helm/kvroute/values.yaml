# With these values the chart runs two routers, two mock workers and NATS. docs/kubernetes.md explains the rest.

image:
  # Where the images are, such as registry.example/team. A published chart has this filled in.
  registry: ""
  router: kvroute-router
  # For workers.engine=torch. kvroute-worker-cpu is the same without CUDA.
  worker: kvroute-worker
  # The chart's appVersion if empty.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# Engines that you already run. With a Service's name, sidecars take the place of the workers.
engines:
  service: ""
  # The release's own if empty.
  namespace: ""
  # The port of the Pods themselves, or its name in the Service.
  port: 8000
  # A second Service in that namespace, of engines that are set apart to prefill. Its port is the above if empty.
  prefill:
    service: ""
    port: ""
  # The most engines that you will run, counting each data-parallel rank. It sizes the sidecars.
  count: 0
  # vllm, sglang or openai.
  kind: vllm
  # A Secret whose entry api-key holds the key that the engines ask for.
  apiKeySecret: ""
  # Lets the sidecars mark the Pod that is cheapest to lose. It grants `patch` on all Pods of that namespace.
  deletionCost: false

# A Secret whose entry token holds a Hugging Face token, for gated models and their tokenizers.
hfTokenSecret: ""

keys:
  # A Secret with the entries keys.toml, admin.key and metrics.key. If empty, the chart makes those keys, once.
  secret: ""
  # The entry with the key that Prometheus scrapes the routers with.
  metricsEntry: metrics.key

# Names and patterns that lead to a served model, or to several by weight. A change of these replaces no Pod.
# For example: {claude-*: coder, coder: {coder-v1: 90, coder-v2: 10}}
aliases: {}

usageLog:
  # A PersistentVolumeClaim, ReadWriteMany if the routers are on several nodes. Each appends to POD_NAME.jsonl.
  claim: ""

# Publishes the routers through the Gateway API.
httpRoute:
  enabled: false
  # The Gateways, such as [{name: public, namespace: gateways}].
  parentRefs: []
  hostnames: []
  # For a whole request, with its wait in the queue and its stream. 0s is none, and "" the Gateway's own default.
  timeout: 1h

# For every Pod. OpenShift chooses the three ids itself, so set them to null there.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}

nats:
  # Your own servers, as for --nats; or a Secret whose entry url holds them. If both are empty, the chart runs one.
  url: ""
  secret: ""
  image: nats:2.11-alpine
  resources:
    requests: {cpu: 100m, memory: 64Mi}
    limits: {memory: 1Gi}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""

router:
  replicas: 2
  # Seconds in which a stopping router still takes requests, while load balancers learn of it.
  drainDelay: 5
  # Seconds that running requests then get. The Pod stops as soon as they have ended.
  drainTimeout: 600
  service:
    type: ClusterIP
    port: 8000
    annotations: {}
  # For one process, which can fill one core and keeps within 1.5 GiB. With --processes, multiply both.
  resources:
    requests: {cpu: 500m, memory: 1536Mi}
    limits: {memory: 2Gi}
  # The rest are the same for router, sidecar and workers. `args` takes any of the command's flags.
  args: []
  env: []
  volumes: []
  volumeMounts: []
  podAnnotations: {}
  podLabels: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""

sidecar:
  # They divide the engines, and two follow each. This is the fewest: the chart adds more for engines.count,
  # so that none follows more than enginesEach, even while one is away.
  replicas: 2
  enginesEach: 200
  # Seconds for which an engine that leaves is still watched, if it has requests.
  drainTimeout: 600
  # Requests that are left out go by the engines that each follows: 5m and 15Mi for one, from 250m and 512Mi.
  resources:
    limits: {memory: 4Gi}
  args: []
  env: []
  volumes: []
  volumeMounts: []
  podAnnotations: {}
  podLabels: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""

workers:
  # mock or torch.
  engine: mock
  # A Hugging Face id, or a folder in one of the volumes. If empty: builtin for mock, the default model for torch.
  model: ""
  replicas: 2
  # Seconds that running requests get before they move to another worker.
  drainTimeout: 25
  # Such as nvidia, where that is not the nodes' default.
  runtimeClassName: ""
  # For a GPU, add limits: {nvidia.com/gpu: 1}. On CPUs, set a memory limit and --num-gpu-blocks.
  resources:
    requests: {cpu: 250m, memory: 256Mi}
  args: []
  env: []
  volumes: []
  volumeMounts: []
  podAnnotations: {}
  podLabels: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""

# Both need the Prometheus Operator. `labels` are those by which your Prometheus selects them.
serviceMonitor:
  enabled: false
  interval: 15s
  labels: {}
alerts:
  enabled: false
  labels: {}

networkPolicy:
  enabled: false
  # NetworkPolicy peers that may call the routers, and that may scrape. An empty list admits everyone.
  # A router has one port for both, so with `clients`, name Prometheus in `scrapers`.
  clients: []
  scrapers: []
  # The engines' event ports carry every prompt and ask for no key. With the labels of the engines' Pods, only
  # the sidecars and those Pods reach them, whatever `enabled` says. The routers and `clients` reach engines.port.
  # With engines.prefill, the labels must fit the Pods of both Services, which send each other KV blocks.
  engines:
    podLabels: {}
    clients: []

# Follows kvroute_router_workers_needed, so Prometheus must scrape the routers.
autoscaling:
  enabled: false
  # keda, which needs prometheusUrl; or hpa, which needs an adapter that serves external metrics.
  kind: keda
  prometheusUrl: ""
  # The served name. It may be left out if there is one model.
  model: ""
  # With engines.service, the engines' Deployment. Otherwise the chart's workers are scaled.
  deployment: ""
  minReplicas: 2
  maxReplicas: 8
  # Seconds for which demand must stay lower before Pods, and their caches, are given up.
  scaleDownAfter: 300
