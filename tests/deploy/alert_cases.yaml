# For `promtool test rules`. Each case lists every alert that fires, so a false alarm fails it too.
rule_files: [../../deploy/monitoring/prometheus/alerts.yaml]
evaluation_interval: 1m

tests:
  - name: A busy fleet, with one short outage and many clients' mistakes
    interval: 1m
    input_series:
      - {series: 'up{job="kvroute-router"}', values: 1x60}
      - {series: 'kvroute_router_ready', values: 1x45 0 1x13}
      - {series: 'kvroute_router_bus_connected', values: 1x60}
      - {series: 'kvroute_frontend_requests_total{model="m", status="success"}', values: 0+100x60}
      - {series: 'kvroute_frontend_requests_total{model="m", status="error"}', values: 0+1x60}
      - {series: 'kvroute_frontend_requests_total{model="m", status="rejected"}', values: 0+500x60}
      - {series: 'kvroute_frontend_time_to_first_token_seconds_bucket{model="m", le="5"}', values: 0+99x60}
      - {series: 'kvroute_frontend_time_to_first_token_seconds_bucket{model="m", le="10"}', values: 0+100x60}
      - {series: 'kvroute_frontend_time_to_first_token_seconds_bucket{model="m", le="+Inf"}', values: 0+100x60}
      - {series: 'kvroute_router_workers{model="m", state="cordoned"}', values: 1x60}
      - {series: 'kvroute_router_engine_up{engine_url="http://a:8000"}', values: 0x10 1x50}
      - {series: 'kvroute_router_indexes{model="m", state="exact"}', values: 4x60}
      - {series: 'kvroute_router_hit_tokens_total{model="m"}', values: 0+600x60}
      - {series: 'kvroute_router_missed_tokens_total{model="m", cause="new"}', values: 0+300x60}
      - {series: 'kvroute_router_missed_tokens_total{model="m", cause="evicted"}', values: 0+90x60}
      - {series: 'kvroute_router_missed_tokens_total{model="m", cause="stale"}', values: 0+10x60}
      - {series: 'kvroute_router_index_gaps_total', values: 0x45 1x15}
      - {series: 'kvroute_router_shortfalls_total{model="m", kind="gave_up"}', values: 0+5x60}
      - {series: 'kvroute_router_outside_prompts_total{tokens="router"}', values: 0+95x60}
      - {series: 'kvroute_router_outside_prompts_total{tokens="estimate"}', values: 0+5x60}
      - {series: 'kvroute_router_unconfirmed_prompts_total', values: 0+1x60}
      - {series: 'kvroute_router_index_digest_mismatches_total', values: 0x60}
    promql_expr_test:
      - expr: count by (alertname) (last_over_time(ALERTS{alertstate="firing"}[1h]))
        eval_time: 1h
        exp_samples: []

  - name: The router has left DNS
    interval: 1m
    input_series:
      - {series: 'up{job="kvroute-router"}', values: 1x30 stale}
    promql_expr_test:
      - expr: count by (alertname) (last_over_time(ALERTS{alertstate="firing"}[1h]))
        eval_time: 1h
        exp_samples:
          - {labels: '{alertname="KvrouteRouterDown"}', value: 1}

  - name: No workers
    interval: 1m
    input_series:
      - {series: 'up{job="kvroute-router"}', values: 1x60}
      - {series: 'kvroute_router_ready', values: 0x60}
      - {series: 'kvroute_router_bus_connected', values: 1x60}
    promql_expr_test:
      - expr: count by (alertname) (last_over_time(ALERTS{alertstate="firing"}[1h]))
        eval_time: 1h
        exp_samples:
          - {labels: '{alertname="KvrouteNoWorkers"}', value: 1}

  - name: Without NATS, only the cause is named
    interval: 1m
    input_series:
      - {series: 'up{job="kvroute-router"}', values: 1x60}
      - {series: 'kvroute_router_ready', values: 0x60}
      - {series: 'kvroute_router_bus_connected', values: 0x60}
    promql_expr_test:
      - expr: count by (alertname) (last_over_time(ALERTS{alertstate="firing"}[1h]))
        eval_time: 1h
        exp_samples:
          - {labels: '{alertname="KvrouteNatsUnreachable"}', value: 1}

  - name: Overload
    interval: 1m
    input_series:
      - {series: 'up{job="kvroute-router"}', values: 1x60}
      - {series: 'kvroute_frontend_requests_total{model="m", status="success"}', values: 0+90x60}
      - {series: 'kvroute_frontend_requests_total{model="m", status="error"}', values: 0+10x60}
      - {series: 'kvroute_frontend_time_to_first_token_seconds_bucket{model="m", le="5"}', values: 0+90x60}
      - {series: 'kvroute_frontend_time_to_first_token_seconds_bucket{model="m", le="10"}', values: 0+100x60}
      - {series: 'kvroute_frontend_time_to_first_token_seconds_bucket{model="m", le="+Inf"}', values: 0+100x60}
    promql_expr_test:
      - expr: count by (alertname) (last_over_time(ALERTS{alertstate="firing"}[1h]))
        eval_time: 1h
        exp_samples:
          - {labels: '{alertname="KvrouteRequestsFailing"}', value: 1}
          - {labels: '{alertname="KvrouteSlowFirstToken"}', value: 1}

  - name: A stuck worker
    interval: 1m
    input_series:
      - {series: 'up{job="kvroute-router"}', values: 1x60}
      - {series: 'up{job="kvroute-worker"}', values: 0x60}
      - {series: 'kvroute_router_workers{model="m", state="stalled"}', values: 1x60}
      - {series: 'kvroute_frontend_model_migration_total{model="m"}', values: 0+2x60}
      - {series: 'kvroute_component_router_requests_total{model="m"}', values: 0+100x60}
    promql_expr_test:
      - expr: count by (alertname) (last_over_time(ALERTS{alertstate="firing"}[1h]))
        eval_time: 1h
        exp_samples:
          - {labels: '{alertname="KvrouteTargetDown"}', value: 1}
          - {labels: '{alertname="KvrouteWorkersLeftOut"}', value: 1}
          - {labels: '{alertname="KvrouteRequestsMigrating"}', value: 1}

  - name: A bad network
    interval: 1m
    input_series:
      - {series: 'up{job="kvroute-router"}', values: 1x60}
      - {series: 'kvroute_worker_failed_transfers_total{model="m"}', values: 0+1x60}
      - {series: 'kvroute_router_bus_dropped_total', values: 0+1x60}
      - {series: 'kvroute_router_bus_refused_total', values: 0x60}
      - {series: 'kvroute_router_index_gaps_total', values: 0+1x60}
      - {series: 'kvroute_router_index_digest_mismatches_total', values: 0x60}
    promql_expr_test:
      - expr: count by (alertname) (last_over_time(ALERTS{alertstate="firing"}[1h]))
        eval_time: 1h
        exp_samples:
          - {labels: '{alertname="KvrouteTransfersFailing"}', value: 1}
          - {labels: '{alertname="KvrouteMessagesLost"}', value: 1}
          - {labels: '{alertname="KvrouteIndexKeepsBreaking"}', value: 1}

  - name: Small pools that send no events
    interval: 1m
    input_series:
      - {series: 'up{job="kvroute-router"}', values: 1x60}
      - {series: 'kvroute_router_indexes{model="m", state="approximate"}', values: 1x60}
      - {series: 'kvroute_router_hit_tokens_total{model="m"}', values: 0+600x60}
      - {series: 'kvroute_router_missed_tokens_total{model="m", cause="evicted"}', values: 0+300x60}
      - {series: 'kvroute_router_missed_tokens_total{model="m", cause="stale"}', values: 0+100x60}
      - {series: 'kvroute_router_misread_prompts_total{instance="r"}', values: 0+1x60}
    promql_expr_test:
      - expr: count by (alertname) (last_over_time(ALERTS{alertstate="firing"}[1h]))
        eval_time: 1h
        exp_samples:
          - {labels: '{alertname="KvrouteIndexNotExact"}', value: 1}
          - {labels: '{alertname="KvroutePredictionsWrong"}', value: 1}
          - {labels: '{alertname="KvroutePromptsMisread"}', value: 1}
          - {labels: '{alertname="KvrouteCacheTooSmall"}', value: 1}

  - name: Engines that hang
    interval: 1m
    input_series:
      - {series: 'up{job="kvroute-router"}', values: 1x60}
      - {series: 'kvroute_frontend_requests_total{model="m", status="cancelled"}', values: 0+40x60}
      - {series: 'kvroute_router_shortfalls_total{model="m", kind="gave_up"}', values: 0+40x60}
    promql_expr_test:
      - expr: count by (alertname) (last_over_time(ALERTS{alertstate="firing"}[1h]))
        eval_time: 1h
        exp_samples:
          - {labels: '{alertname="KvrouteClientsGivingUp"}', value: 1}

  - name: An agent whose prompts the router cannot read
    interval: 1m
    input_series:
      - {series: 'up{job="kvroute-router"}', values: 1x60}
      - {series: 'kvroute_router_outside_prompts_total{tokens="router"}', values: 0+70x60}
      - {series: 'kvroute_router_outside_prompts_total{tokens="estimate"}', values: 0+30x60}
      - {series: 'kvroute_router_unconfirmed_prompts_total', values: 0+0x60}
    promql_expr_test:
      - expr: count by (alertname) (last_over_time(ALERTS{alertstate="firing"}[1h]))
        eval_time: 1h
        exp_samples:
          - {labels: '{alertname="KvroutePromptsNotExact"}', value: 1}

  - name: An engine whose events show other prompts
    interval: 1m
    input_series:
      - {series: 'up{job="kvroute-router"}', values: 1x60}
      - {series: 'kvroute_router_outside_prompts_total{tokens="router"}', values: 0+100x60}
      - {series: 'kvroute_router_outside_prompts_total{tokens="estimate"}', values: 0+0x60}
      - {series: 'kvroute_router_unconfirmed_prompts_total', values: 0+30x60}
    promql_expr_test:
      - expr: count by (alertname) (last_over_time(ALERTS{alertstate="firing"}[1h]))
        eval_time: 1h
        exp_samples:
          - {labels: '{alertname="KvroutePromptsNotExact"}', value: 1}

  - name: A dead engine, and no API server
    interval: 1m
    input_series:
      - {series: 'up{job="kvroute-router"}', values: 1x60}
      - {series: 'kvroute_router_engine_up{engine_url="http://a:8000", engine_pod="vllm-a"}', values: 0x60}
      - {series: 'kvroute_router_engine_up{engine_url="http://b:8000", engine_pod="vllm-b"}', values: 1x60}
      - {series: 'kvroute_router_discovery_failing{source="k8s:ml/vllm:8000"}', values: 1x60}
    promql_expr_test:
      - expr: count by (alertname) (last_over_time(ALERTS{alertstate="firing"}[1h]))
        eval_time: 1h
        exp_samples:
          - {labels: '{alertname="KvrouteEngineDown"}', value: 1}
          - {labels: '{alertname="KvrouteDiscoveryFailing"}', value: 1}
    alert_rule_test:
      - alertname: KvrouteEngineDown
        eval_time: 1h
        exp_alerts:
          - exp_labels: {severity: warning, engine_url: "http://a:8000", engine_pod: vllm-a}
            exp_annotations: {summary: "The engine http://a:8000 (Pod vllm-a) is out of use."}
