# For `promtool test rules`. A case without exp_alerts expects none, and so do the jobs that a case leaves out.
rule_files: [../../deploy/chart/monitoring/alerts.yaml]
evaluation_interval: 1m
tests:
  - name: a pool is down when its last serving replica goes
    interval: 1m
    input_series:
      - {series: 'dspark_draining{job="gone",instance="a"}', values: 0+0x9 stale}
      - {series: 'dspark_draining{job="rolling",instance="a"}', values: 0+0x8 1 stale}
      - {series: 'dspark_draining{job="rolling",instance="b"}', values: _x8 0+0x30}
      - {series: 'dspark_draining{job="restarted",instance="a"}', values: 0+0x9 stale _ _ 0+0x30}
    alert_rule_test:
      - {alertname: DsparkPoolDown, eval_time: 14m}
      - alertname: DsparkPoolDown
        eval_time: 16m
        exp_alerts:
          - exp_labels: {job: gone, severity: warning}
            exp_annotations:
              summary: gone has no replica that serves.
              description: Engines decode without drafts. Read the replicas' logs and events.

  - name: shedding counts as a share of the pool's rounds
    interval: 1m
    input_series:
      - {series: 'dspark_rounds_total{job="busy",instance="a",status="ok"}', values: 0+800x30}
      - {series: 'dspark_rounds_total{job="busy",instance="a",status="shed"}', values: 0+200x30}
      - {series: 'dspark_rounds_total{job="busy",instance="b",status="ok"}', values: 0+1000x30}
      - {series: 'dspark_rounds_total{job="fine",instance="a",status="ok"}', values: 0+9600x30}
      - {series: 'dspark_rounds_total{job="fine",instance="a",status="shed"}', values: 0+400x30}
      - {series: 'dspark_rounds_total{job="idle",instance="a",status="shed"}', values: 50+0x30}
    alert_rule_test:
      - {alertname: DsparkRoundsShed, eval_time: 9m}
      - alertname: DsparkRoundsShed
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: busy, severity: warning}
            exp_annotations:
              summary: busy sheds 10% of its rounds.
              description: Not every request fits its deadline. Add a replica, or raise the engines' timeout.

  - name: slots are full only if the other replicas' are too
    interval: 1m
    input_series:
      - {series: 'dspark_slots{job="full",instance="a"}', values: 20+0x30}
      - {series: 'dspark_slots_used{job="full",instance="a"}', values: 19+0x30}
      - {series: 'dspark_slots{job="uneven",instance="a"}', values: 20+0x30}
      - {series: 'dspark_slots_used{job="uneven",instance="a"}', values: 20+0x30}
      - {series: 'dspark_slots{job="uneven",instance="b"}', values: 20+0x30}
      - {series: 'dspark_slots_used{job="uneven",instance="b"}', values: 10+0x30}
    alert_rule_test:
      - {alertname: DsparkSlotsFull, eval_time: 9m}
      - alertname: DsparkSlotsFull
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: full, severity: warning}
            exp_annotations:
              summary: full has 95% of its slots in use.
              description: Requests that find none get no drafts. Add a replica, or raise --slots.

  - name: pages are short when rows keep being cut
    interval: 1m
    input_series:
      - {series: 'dspark_cut_rows_total{job="pool",instance="short"}', values: 0+16x30}
      - {series: 'dspark_cut_rows_total{job="pool",instance="once"}', values: 0+0x15 4096+0x15}
    alert_rule_test:
      - {alertname: DsparkPagePoolFull, eval_time: 9m}
      - alertname: DsparkPagePoolFull
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: pool, instance: short, severity: warning}
            exp_annotations:
              summary: short cuts running requests' context.
              description: Its pool of pages has run out, so drafts are weaker. Add a replica, or raise --pool-mib.

  - name: weights may be mixed for as long as a rollout takes
    interval: 1m
    input_series:
      - {series: 'dspark_drafter_info{job="stuck",instance="a",identity="1",fingerprint="1"}', values: 1+0x70}
      - {series: 'dspark_drafter_info{job="stuck",instance="b",identity="2",fingerprint="2"}', values: 1+0x70}
      - {series: 'dspark_drafter_info{job="stuck",instance="c",identity="2",fingerprint="3"}', values: 1+0x70}
      - {series: 'dspark_drafter_info{job="rolled",instance="a",identity="1",fingerprint="1"}', values: 1+0x40 stale}
      - {series: 'dspark_drafter_info{job="rolled",instance="b",identity="2",fingerprint="2"}', values: 1+0x70}
      - {series: 'dspark_drafter_info{job="rolled",instance="c",identity="2",fingerprint="2"}', values: 1+0x70}
    alert_rule_test:
      - {alertname: DsparkMixedWeights, eval_time: 39m}
      - alertname: DsparkMixedWeights
        eval_time: 65m
        exp_alerts:
          - exp_labels: {job: stuck, severity: warning}
            exp_annotations:
              summary: stuck serves 3 different drafters.
              description: A rollout is stuck, or the checkpoint changed under its name.

  - name: an unreadable allow-list is news once it stays so
    interval: 1m
    input_series:
      - {series: 'dspark_allow_list_stale{job="pool",instance="broken"}', values: 1+0x10}
      - {series: 'dspark_allow_list_stale{job="pool",instance="mended"}', values: 1 1 0+0x8}
    alert_rule_test:
      - {alertname: DsparkAllowListStale, eval_time: 4m}
      - alertname: DsparkAllowListStale
        eval_time: 8m
        exp_alerts:
          - exp_labels: {job: pool, instance: broken, severity: warning}
            exp_annotations:
              summary: broken cannot read its allowed keys.
              description: The last good list stands, so no key is added or revoked. Its log says why.

  - name: an outage lasts, and other reasons have their own alert
    interval: 1m
    input_series:
      - {series: 'dspark_engine_rounds_total{job="vllm",instance="cut-off",status="timeout"}', values: 0+10x30}
      - {series: 'dspark_engine_rounds_total{job="vllm",instance="cut-off",status="unavailable"}', values: 0+990x30}
      - {series: 'dspark_engine_rounds_total{job="vllm",instance="blip",status="ok"}', values: 0+1000x30}
      - {series: 'dspark_engine_rounds_total{job="vllm",instance="blip",status="timeout"}', values: 0+0x18 500+0x12}
      - {series: 'dspark_engine_rounds_total{job="vllm",instance="slow-link",status="ok"}', values: 0+400x30}
      - {series: 'dspark_engine_rounds_total{job="vllm",instance="slow-link",status="partial"}', values: 0+200x30}
      - {series: 'dspark_engine_rounds_total{job="vllm",instance="slow-link",status="shed"}', values: 0+190x30}
      - {series: 'dspark_engine_rounds_total{job="vllm",instance="slow-link",status="full"}', values: 0+10x30}
      - {series: 'dspark_engine_rounds_total{job="vllm",instance="slow-link",status="catching_up"}', values: 0+200x30}
    alert_rule_test:
      - {alertname: DsparkOutage, eval_time: 2m}
      - alertname: DsparkOutage
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: vllm, instance: cut-off, severity: warning}
            exp_annotations:
              summary: cut-off gets no answer in 100% of its rounds.
              description: If the pool is up, check the engine's keys, its label for the NetworkPolicy, and its timeout.
      - {alertname: DsparkRoundsWithoutDrafts, eval_time: 9m}
      - alertname: DsparkRoundsWithoutDrafts
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: vllm, instance: slow-link, status: catching_up, severity: warning}
            exp_annotations:
              summary: slow-link gets catching_up in 20% of its rounds.
              description: These rounds have no drafts. docs/vllm.md gives each status's cause.

  - name: acceptance is judged against its own past, or a floor
    interval: 1m
    input_series:
      - {series: 'dspark_engine_verified_drafts_total{job="fallen",source="drafter",position="0"}', values: 0+100x180}
      - {series: 'dspark_engine_accepted_drafts_total{job="fallen",source="drafter",position="0"}', values: 0+80x120 9640+40x59}
      - {series: 'dspark_engine_verified_drafts_total{job="dipped",source="drafter",position="0"}', values: 0+100x180}
      - {series: 'dspark_engine_accepted_drafts_total{job="dipped",source="drafter",position="0"}', values: 0+80x120 9670+70x59}
      - {series: 'dspark_engine_verified_drafts_total{job="modest",source="drafter",position="0"}', values: 0+100x180}
      - {series: 'dspark_engine_accepted_drafts_total{job="modest",source="drafter",position="0"}', values: 0+40x180}
      - {series: 'dspark_engine_verified_drafts_total{job="modest",source="lookup",position="0"}', values: 0+0x120 900+900x59}
      - {series: 'dspark_engine_verified_drafts_total{job="quiet",source="drafter",position="0"}', values: 0+10x180}
      - {series: 'dspark_engine_accepted_drafts_total{job="quiet",source="drafter",position="0"}', values: 0+0x180}
      - {series: 'dspark_engine_verified_drafts_total{job="new",source="drafter",position="0"}', values: _x125 0+100x55}
      - {series: 'dspark_engine_accepted_drafts_total{job="new",source="drafter",position="0"}', values: _x125 0+0x55}
    alert_rule_test:
      - {alertname: DsparkAcceptanceFallen, eval_time: 130m}
      - alertname: DsparkAcceptanceFallen
        eval_time: 170m
        exp_alerts:
          - exp_labels: {job: fallen, severity: warning}
            exp_annotations:
              summary: fallen accepts only 40% of first drafts.
              description: &advice Look for new weights on either side, other traffic, or many partial rounds.
          - exp_labels: {job: new, severity: warning}
            exp_annotations: {summary: new accepts only 0% of first drafts., description: *advice}
