# What to do about each alert is in docs/operations.md.
groups:
  - name: kvroute-serving
    rules:
      - alert: KvrouteRouterDown
        # A stopped container leaves DNS, so its `up` disappears instead of falling to 0.
        expr: absent(up{job="kvroute-router"} == 1)
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "No router can be scraped."}

      - alert: KvrouteNoWorkers
        expr: kvroute_router_ready == 0 and kvroute_router_bus_connected == 1
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "Router {{ $labels.instance }} has no worker to send a request to."}

      - alert: KvrouteNatsUnreachable
        expr: kvroute_router_bus_connected == 0 or kvroute_worker_bus_connected == 0
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.instance }} is not connected to NATS."}

      - alert: KvrouteRequestsFailing
        expr: |
          sum by (model) (rate(kvroute_frontend_requests_total{status="error"}[5m]))
            / sum by (model) (rate(kvroute_frontend_requests_total{status=~"success|error"}[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "{{ $value | humanizePercentage }} of requests for {{ $labels.model }} fail."}

      - alert: KvrouteClientsGivingUp
        expr: |
          sum by (model) (rate(kvroute_router_shortfalls_total{kind="gave_up"}[5m]))
            / sum by (model) (rate(kvroute_frontend_requests_total[5m])) > 0.25
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "{{ $value | humanizePercentage }} of the clients of {{ $labels.model }} give up waiting."}

      - alert: KvrouteSlowFirstToken
        expr: |
          histogram_quantile(0.95,
            sum by (model, le) (rate(kvroute_frontend_time_to_first_token_seconds_bucket[5m]))) > 5
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "Over 5% of requests for {{ $labels.model }} wait more than 5 s for a token."}

      - alert: KvrouteTargetDown
        expr: up{job=~"kvroute-.+"} == 0
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} cannot be scraped."}

      - alert: KvrouteWorkersLeftOut
        expr: max by (model, state) (kvroute_router_workers{state=~"stalled|sidelined|kept_apart"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.model }} has workers that are {{ $labels.state }}."}

      - alert: KvrouteEngineDown
        expr: min by (engine_url, engine_pod) (kvroute_router_engine_up) == 0
        # A Pod that loads its model counts as down too.
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The engine {{ $labels.engine_url }}{{ with $labels.engine_pod }} (Pod {{ . }}){{ end }} is out of use."

      - alert: KvrouteDiscoveryFailing
        expr: max by (source) (kvroute_router_discovery_failing) == 1
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.source }} fails, so its engines neither join nor leave."}

      - alert: KvrouteRequestsMigrating
        expr: |
          sum by (model) (rate(kvroute_frontend_model_migration_total[5m]))
            / sum by (model) (rate(kvroute_component_router_requests_total[5m])) > 0.01
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "Requests for {{ $labels.model }} keep losing their workers."}

      - alert: KvrouteTransfersFailing
        expr: sum by (model) (rate(kvroute_worker_failed_transfers_total[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "Workers of {{ $labels.model }} keep failing to fetch KV blocks."}

      - alert: KvrouteMessagesLost
        expr: |
          rate(kvroute_router_bus_dropped_total[5m]) + rate(kvroute_router_bus_refused_total[5m]) > 0
            or rate(kvroute_worker_bus_dropped_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} keeps losing messages, or cannot read them."}

  # These cost only hits, so clients see nothing but slower replies.
  - name: kvroute-cache
    rules:
      - record: kvroute:missed_tokens:share15m
        expr: |
          sum by (model, cause) (rate(kvroute_router_missed_tokens_total[15m]))
            / on (model) group_left ()
          (sum by (model) (rate(kvroute_router_hit_tokens_total[15m]))
            + sum by (model) (rate(kvroute_router_missed_tokens_total[15m])))

      - alert: KvrouteIndexNotExact
        expr: max by (model) (kvroute_router_indexes{state!="exact"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "A router does not know what some workers of {{ $labels.model }} hold."}

      - alert: KvrouteIndexKeepsBreaking
        expr: |
          increase(kvroute_router_index_gaps_total[5m])
            + increase(kvroute_router_index_digest_mismatches_total[5m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "Router {{ $labels.instance }} repairs its index again and again."}

      - alert: KvroutePredictionsWrong
        expr: kvroute:missed_tokens:share15m{cause="stale"} > 0.05
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of prompt tokens for {{ $labels.model }} were expected to hit, and missed."

      - alert: KvroutePromptsMisread
        expr: increase(kvroute_router_misread_prompts_total[15m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "Engines make other tokens of some requests than router {{ $labels.instance }} does."}

      - alert: KvroutePromptsNotExact
        expr: |
          (sum(rate(kvroute_router_outside_prompts_total{tokens="estimate"}[15m]))
            + sum(rate(kvroute_router_unconfirmed_prompts_total[15m])))
            / sum(rate(kvroute_router_outside_prompts_total[15m])) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of prompts are estimated, or never show in their engine's events."

      - alert: KvrouteCacheTooSmall
        expr: kvroute:missed_tokens:share15m{cause="evicted"} > 0.2
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of prompt tokens for {{ $labels.model }} had been evicted."
