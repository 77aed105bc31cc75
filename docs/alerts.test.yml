# Run with `promtool test rules docs/alerts.test.yml`. Each layer is healthy at first, when its
# alert must be silent, and then goes wrong.
rule_files:
  - alerts.yml

tests:
  - name: a few failures reach many followers
    interval: 1m
    input_series:
      - series: 'coalesce_requests_total{layer="api"}'
        values: 0+1000x60
      - series: 'coalesce_failures_total{layer="api"}'
        values: 0+1x60
      - series: 'coalesce_follower_failures_total{layer="api"}'
        values: 0x30 99+99x29
    alert_rule_test:
      - alertname: CoalesceCallersFailing
        eval_time: 30m
      - alertname: CoalesceCallersFailing
        eval_time: 45m
        exp_alerts:
          - exp_labels: { layer: api, severity: critical }
            exp_annotations:
              summary: Backend failures reach 10% of requests to api.

  - name: waits grow long
    interval: 1m
    input_series:
      - series: 'coalesce_wait_duration_seconds_bucket{layer="api", le="5"}'
        values: 0+100x30 3050+50x29
      - series: 'coalesce_wait_duration_seconds_bucket{layer="api", le="10"}'
        values: 0+100x60
      - series: 'coalesce_wait_duration_seconds_bucket{layer="api", le="+Inf"}'
        values: 0+100x60
    alert_rule_test:
      - alertname: CoalesceWaitsLong
        eval_time: 30m
      - alertname: CoalesceWaitsLong
        eval_time: 45m
        exp_alerts:
          - exp_labels: { layer: api, severity: warning }
            exp_annotations:
              summary: The slowest 1% of followers in api wait over 5 s.

  - name: requests are refused
    interval: 1m
    input_series:
      - series: 'coalesce_requests_total{layer="api"}'
        values: 0+1000x60
      - series: 'coalesce_rejections_total{layer="api"}'
        values: 0+1x30 230+200x29
    alert_rule_test:
      - alertname: CoalesceRejecting
        eval_time: 30m
      - alertname: CoalesceRejecting
        eval_time: 45m
        exp_alerts:
          - exp_labels: { layer: api, severity: critical }
            exp_annotations:
              summary: An open breaker or max_waiters refuses 20% of requests to api.

  - name: sharing stops, beside a layer that never shared
    interval: 1m
    input_series:
      - series: 'coalesce_requests_total{layer="api"}'
        values: 0+1000x150
      - series: 'coalesce_calls_total{layer="api"}'
        values: 0+100x120 13000+1000x29
      - series: 'coalesce_requests_total{layer="unshared"}'
        values: 0+1000x150
      - series: 'coalesce_calls_total{layer="unshared"}'
        values: 0+1000x150
    alert_rule_test:
      - alertname: CoalesceRatioDropped
        eval_time: 120m
      - alertname: CoalesceRatioDropped
        eval_time: 145m
        exp_alerts:
          - exp_labels: { layer: api, severity: warning }
            exp_annotations:
              summary: Requests to api have stopped sharing calls.

  - name: the bound on flights is reached
    interval: 1m
    input_series:
      - series: 'coalesce_bypassed_total{layer="api", reason="method"}'
        values: 0+50x60
      - series: 'coalesce_bypassed_total{layer="api", reason="too_many_flights"}'
        values: 0x30 5+5x29
    alert_rule_test:
      - alertname: CoalesceFlightLimitReached
        eval_time: 30m
      - alertname: CoalesceFlightLimitReached
        eval_time: 45m
        exp_alerts:
          - exp_labels: { layer: api, severity: warning }
            exp_annotations:
              summary: Requests pass through api because max_flights is reached.

  - name: temporary files near their bound
    interval: 1m
    input_series:
      - series: 'coalesce_spilled_bytes{layer="api"}'
        values: 1048576x30 943718400x29
    alert_rule_test:
      - alertname: CoalesceSpillHigh
        eval_time: 30m
      - alertname: CoalesceSpillHigh
        eval_time: 45m
        exp_alerts:
          - exp_labels: { layer: api, severity: warning }
            exp_annotations:
              summary: Slow readers of api hold 900MiB of temporary files.

  - name: Redis goes away, after a blip
    interval: 1m
    input_series:
      - series: 'coalesce_remote_fallbacks_total{layer="api"}'
        values: 0x24 3x5 8+5x29
    alert_rule_test:
      - alertname: CoalesceRedisUnavailable
        eval_time: 29m
      - alertname: CoalesceRedisUnavailable
        eval_time: 45m
        exp_alerts:
          - exp_labels: { layer: api, severity: warning }
            exp_annotations:
              summary: Redis is unavailable to api, which coalesces within each process only.
