# A pool is the sidecars of one Prometheus job. None of these faults costs a token, so none is critical.
groups:
  - name: dspark-sidecars
    rules:
      - alert: DsparkPoolDown
        # A replica that is loading, or gone, exports none of our metrics.
        expr: |
          group by (job) (last_over_time(dspark_draining[6h]))
          unless group by (job) (dspark_draining == 0)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} has no replica that serves."
          description: Engines decode without drafts. Read the replicas' logs and events.

      - alert: DsparkRoundsShed
        expr: |
          sum by (job) (rate(dspark_rounds_total{status="shed"}[5m]))
          / sum by (job) (rate(dspark_rounds_total[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} sheds {{ $value | humanizePercentage }} of its rounds."
          description: Not every request fits its deadline. Add a replica, or raise the engines' timeout.

      - alert: DsparkSlotsFull
        expr: |
          sum by (job) (avg_over_time(dspark_slots_used[5m]) and dspark_slots)
          / sum by (job) (dspark_slots) > 0.9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} has {{ $value | humanizePercentage }} of its slots in use."
          description: Requests that find none get no drafts. Add a replica, or raise --slots.

      - alert: DsparkPagePoolFull
        # Not the free pages: the prefix cache takes them all in a healthy sidecar.
        expr: rate(dspark_cut_rows_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cuts running requests' context."
          description: Its pool of pages has run out, so drafts are weaker. Add a replica, or raise --pool-mib.

      - alert: DsparkMixedWeights
        expr: count by (job) (group by (job, identity, fingerprint) (dspark_drafter_info)) > 1
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} serves {{ $value }} different drafters."
          description: A rollout is stuck, or the checkpoint changed under its name.

      - alert: DsparkAllowListStale
        expr: dspark_allow_list_stale == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot read its allowed keys."
          description: The last good list stands, so no key is added or revoked. Its log says why.

  - name: dspark-engines
    rules:
      - alert: DsparkOutage
        expr: |
          sum by (job, instance) (rate(dspark_engine_rounds_total{status=~"timeout|unavailable"}[2m]))
          / sum by (job, instance) (rate(dspark_engine_rounds_total[2m])) > 0.1
        for: 3m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} gets no answer in {{ $value | humanizePercentage }} of its rounds."
          description: If the pool is up, check the engine's keys, its label for the NetworkPolicy, and its timeout.

      - alert: DsparkRoundsWithoutDrafts
        # Every reason that has no alert of its own.
        expr: |
          sum by (job, instance, status)
            (rate(dspark_engine_rounds_total{status!~"ok|partial|shed|timeout|unavailable"}[5m]))
          / on (job, instance) group_left sum by (job, instance) (rate(dspark_engine_rounds_total[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} gets {{ $labels.status }} in {{ $value | humanizePercentage }} of its rounds."
          description: These rounds have no drafts. docs/vllm.md gives each status's cause.

      - alert: DsparkAcceptanceFallen
        # Of first drafts, which a change of verify length leaves alone. The floor of 20% catches a drafter
        # that never was good, and the last line a sample too small to judge.
        expr: |
          (
            sum by (job) (rate(dspark_engine_accepted_drafts_total{source="drafter",position="0"}[15m]))
            / sum by (job) (rate(dspark_engine_verified_drafts_total{source="drafter",position="0"}[15m]))
            < (
              0.75 * sum by (job) (increase(dspark_engine_accepted_drafts_total{source="drafter",position="0"}[1d] offset 1h))
              / sum by (job) (increase(dspark_engine_verified_drafts_total{source="drafter",position="0"}[1d] offset 1h))
              > 0.2
              or 0.2 * group by (job) (dspark_engine_verified_drafts_total)
            )
          )
          and sum by (job) (increase(dspark_engine_verified_drafts_total{source="drafter",position="0"}[15m])) > 500
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} accepts only {{ $value | humanizePercentage }} of first drafts."
          description: Look for new weights on either side, other traffic, or many partial rounds.
