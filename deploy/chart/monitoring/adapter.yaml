# Values for the prometheus-adapter chart: the two metrics that the autoscaler reads.
rules:
  custom:
    - seriesQuery: dspark_slots_used{namespace!="",pod!=""}
      resources: &pods
        overrides:
          namespace: {resource: namespace}
          pod: {resource: pod}
      name: {as: dspark_slots_used_percent}
      metricsQuery: >-
        100 * sum by (<<.GroupBy>>) (avg_over_time(dspark_slots_used{<<.LabelMatchers>>}[2m]))
        / sum by (<<.GroupBy>>) (dspark_slots{<<.LabelMatchers>>})
    - seriesQuery: dspark_rounds_total{namespace!="",pod!=""}
      resources: *pods
      name: {as: dspark_shed_rounds_per_second}
      metricsQuery: sum by (<<.GroupBy>>) (rate(dspark_rounds_total{status="shed",<<.LabelMatchers>>}[2m]))
