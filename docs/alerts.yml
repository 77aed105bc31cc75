# Prometheus alert rules for tower-coalesce. operations.md says what to do about each.
groups:
  - name: tower-coalesce
    rules:
      - alert: CoalesceCallersFailing
        expr: |
          (
            sum by (job, layer) (rate(coalesce_failures_total[5m]))
            + sum by (job, layer) (rate(coalesce_follower_failures_total[5m]))
          ) / sum by (job, layer) (rate(coalesce_requests_total[5m])) > 0.05
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: Backend failures reach {{ $value | humanizePercentage }} of requests to {{ $labels.layer }}.

      - alert: CoalesceWaitsLong
        expr: |
          histogram_quantile(
            0.99, sum by (job, layer, le) (rate(coalesce_wait_duration_seconds_bucket[5m]))
          ) > 5
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: The slowest 1% of followers in {{ $labels.layer }} wait over 5 s.

      - alert: CoalesceRejecting
        expr: |
          sum by (job, layer) (rate(coalesce_rejections_total[5m]))
          / sum by (job, layer) (rate(coalesce_requests_total[5m])) > 0.01
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: An open breaker or max_waiters refuses {{ $value | humanizePercentage }} of requests to {{ $labels.layer }}.

      - alert: CoalesceRatioDropped
        expr: |
          sum by (job, layer) (rate(coalesce_calls_total[5m]))
          / (sum by (job, layer) (rate(coalesce_requests_total[5m])) > 1) > 0.9
          and
          sum by (job, layer) (rate(coalesce_calls_total[30m] offset 1h))
          / sum by (job, layer) (rate(coalesce_requests_total[30m] offset 1h)) < 0.5
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: Requests to {{ $labels.layer }} have stopped sharing calls.

      - alert: CoalesceFlightLimitReached
        expr: sum by (job, layer) (rate(coalesce_bypassed_total{reason="too_many_flights"}[5m])) > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: Requests pass through {{ $labels.layer }} because max_flights is reached.

      - alert: CoalesceSpillHigh
        expr: max by (job, layer) (coalesce_spilled_bytes) > 800 * 1024 * 1024
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: Slow readers of {{ $labels.layer }} hold {{ $value | humanize1024 }}B of temporary files.

      - alert: CoalesceRedisUnavailable
        expr: sum by (job, layer) (rate(coalesce_remote_fallbacks_total[5m])) > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: Redis is unavailable to {{ $labels.layer }}, which coalesces within each process only.
