# Example rules for the metrics in docs/console.md. They take the scrape job to be named yagpcc.
groups:
  - name: yagpcc
    rules:
      - alert: YagpccSessionsBlocked
        expr: yagpcc_sessions{state="blocked"} > 0
        for: 5m
        annotations:
          summary: "{{ $value }} sessions wait for locks; see `yagpcc sessions --state blocked`"
      - alert: YagpccManyErrors
        expr: >
          sum without (status) (rate(yagpcc_statements_total{status="error"}[10m]))
          > 0.05 * sum without (status) (rate(yagpcc_statements_total[10m]))
        for: 10m
        annotations:
          summary: Over 5% of statements fail; see `yagpcc history top --sort failures`
      - alert: YagpccHeavySpill
        expr: rate(yagpcc_spill_bytes_total[10m]) > 100e6
        for: 10m
        annotations:
          summary: "{{ $labels.user }} spills over 100 MB/s in {{ $labels.database }}"
      - alert: YagpccRetransmits
        expr: sum without (database, user) (rate(yagpcc_interconnect_retransmits_total[5m])) > 100
        for: 10m
        annotations:
          summary: The interconnect is losing packets
      - alert: YagpccDown
        expr: up{job="yagpcc"} == 0 or yagpcc_servers == 0 or yagpcc_disconnected_servers > 0
        for: 5m
        annotations:
          summary: The agent is down, or cannot see its server; see `yagpcc doctor`
      - alert: YagpccServerDown
        expr: yagpcc_server_up == 0
        for: 2m
        annotations:
          summary: "{{ $labels.server }} in {{ $labels.data_directory }} on {{ $labels.host }} is down"
      - alert: YagpccFiguresIncomplete
        expr: max_over_time(yagpcc_server_problem{kind!="down"}[5m]) == 1
        for: 10m
        annotations:
          summary: "The figures of {{ $labels.server }} on {{ $labels.host }} are incomplete ({{ $labels.kind }}); see `yagpcc doctor`"
      - alert: YagpccHostMissing
        expr: yagpcc_host_up == 0 or yagpcc_host_lag_seconds > 30
        for: 2m
        annotations:
          summary: "Figures lack the part of {{ $labels.host }}; see `yagpcc cluster`"
      - alert: YagpccDropping
        expr: rate(yagpcc_host_dropped_records_total[10m]) > 0
        for: 20m
        annotations:
          summary: "The agent on {{ $labels.host }} keeps dropping records"
      - alert: YagpccHistoryLosingRecords
        expr: increase(yagpcc_history_dropped_records_total[1h]) + increase(yagpcc_history_rejected_records_total[1h]) > 0
        annotations:
          summary: History has dropped records, or its database has refused some; see `yagpcc history status`
      - alert: YagpccHistoryFailing
        expr: yagpcc_history_failing == 1
        for: 5m
        annotations:
          summary: History is not being written; see `yagpcc history status`
