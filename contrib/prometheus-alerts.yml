# Alert rules for the metrics of yagpcc, which docs/monitoring.md describes. Set the thresholds to suit your workload.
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
        # In a job of another name, a target counts as an agent for a day after it last answered as one.
        expr: >
          up{job="yagpcc"} == 0
          or (up == 0 and on (job, instance) last_over_time(yagpcc_build_info[1d]))
          or yagpcc_servers == 0
          or yagpcc_disconnected_servers > 0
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

  # Each of these looks up its culprit for the summary. As labels, the culprit's would make a new alert, and
  # restart `for`, whenever another statement took the lead.
  - name: yagpcc-culprits
    rules:
      - alert: YagpccLongStatement
        expr: yagpcc_longest_statement_seconds > 3600
        for: 1m
        annotations:
          summary: >-
            A statement has run for {{ $value | humanizeDuration }} on {{ $labels.host }}
            {{- range printf "yagpcc_longest_statement_info{job=%q,instance=%q,data_directory=%q}"
            $labels.job $labels.instance $labels.data_directory | query }}:
            {{ .Labels.user }} in {{ .Labels.database }}; see `yagpcc query {{ .Labels.key }}`{{ end }}
      - alert: YagpccOldTransaction
        expr: yagpcc_oldest_transaction_seconds > 7200
        for: 1m
        annotations:
          summary: >-
            A transaction has been open for {{ $value | humanizeDuration }} on {{ $labels.host }}
            {{- range printf "yagpcc_oldest_transaction_info{job=%q,instance=%q,data_directory=%q}"
            $labels.job $labels.instance $labels.data_directory | query }}:
            session {{ .Labels.session }} of {{ .Labels.user }} in {{ .Labels.database }}
            {{- with .Labels.key }}; see `yagpcc query {{ . }}`{{ end }}{{ end }}
      - alert: YagpccLongLockWait
        expr: yagpcc_longest_lock_wait_seconds > 300
        for: 1m
        annotations:
          summary: >-
            A statement has waited {{ $value | humanizeDuration }} for a lock on {{ $labels.host }}
            {{- range printf "yagpcc_longest_lock_wait_info{job=%q,instance=%q,data_directory=%q}"
            $labels.job $labels.instance $labels.data_directory | query }}:
            {{ .Labels.user }} in {{ .Labels.database }}
            {{- with .Labels.blocker }}, behind session {{ . }}{{ end }}
            {{- with .Labels.key }}; see `yagpcc query {{ . }}`{{ end }}{{ end }}
      - alert: YagpccLargeSpill
        expr: yagpcc_largest_spill_bytes > 50 * 1024 ^ 3
        for: 1m
        annotations:
          summary: >-
            A statement has spilled {{ $value | humanize1024 }}B on {{ $labels.host }}
            {{- range printf "yagpcc_largest_spill_info{job=%q,instance=%q,data_directory=%q}"
            $labels.job $labels.instance $labels.data_directory | query }}:
            {{ .Labels.user }} in {{ .Labels.database }}; see `yagpcc query {{ .Labels.key }}`{{ end }}

  - name: yagpcc-load
    rules:
      - alert: YagpccLongQueue
        expr: yagpcc_queue_length > 20
        for: 10m
        annotations:
          summary: "{{ $value }} sessions wait in the resource {{ $labels.kind }} {{ $labels.queue }}; see `yagpcc sessions --state waiting`"
      - alert: YagpccLongQueueWait
        expr: yagpcc_queue_longest_wait_seconds > 900
        for: 1m
        annotations:
          summary: >-
            A session has waited {{ $value | humanizeDuration }} in the resource {{ $labels.kind }} {{ $labels.queue }};
            see `yagpcc sessions --state waiting`
      - alert: YagpccContention
        expr: yagpcc_active_sessions{wait=~"Lock|LWLock"} > 20
        for: 5m
        annotations:
          summary: "{{ $value }} sessions are in waits of the type {{ $labels.wait }} on {{ $labels.host }}; see `yagpcc history load`"
      - alert: YagpccSegmentSkew
        expr: >
          rate(yagpcc_segment_cpu_seconds_total{segment!="-1"}[10m]) > 0.5
          > ignoring (segment, segment_host) group_left
          1.5 * avg without (segment, segment_host) (rate(yagpcc_segment_cpu_seconds_total{segment!="-1"}[10m]))
        for: 30m
        annotations:
          summary: Segment {{ $labels.segment }} on {{ $labels.segment_host }} uses over 1.5 times the CPU of the mean segment; see `yagpcc queries`
      - alert: YagpccCostlyShape
        expr: >
          rate(yagpcc_shape_cpu_seconds_total{query_id!="(other)"}[10m])
          > on (job, instance) group_left 0.5 * sum by (job, instance) (yagpcc_host_cpus)
        for: 15m
        annotations:
          summary: One shape uses over half of all CPUs; see `yagpcc history top --query-id {{ $labels.query_id }}`

  - name: yagpcc-rules
    rules:
      - alert: YagpccRuleStoppedQueries
        expr: increase(yagpcc_rule_hits_total{action=~"cancel|terminate", outcome="done"}[10m]) > 0
        annotations:
          summary: The rule {{ $labels.rule }} has had to {{ $labels.action }} in the last 10 minutes
      - alert: YagpccRuleFailing
        expr: increase(yagpcc_rule_hits_total{outcome="failed"}[10m]) > 0
        annotations:
          summary: The rule {{ $labels.rule }} has failed to {{ $labels.action }}; see the agent's log
      - alert: YagpccRulesLimited
        expr: max_over_time(yagpcc_rules_limited[5m]) == 1
        annotations:
          summary: Rules have passed their limit of actions a minute, and past it they only notify
      - alert: YagpccRulesReloadFailed
        expr: yagpcc_rules_reload_failed == 1
        for: 5m
        annotations:
          summary: The changed rules were refused, so the old ones are in force; see the agent's log
      - alert: YagpccWebhookFailing
        expr: >
          sum without (outcome) (increase(yagpcc_webhook_notifications_total{outcome=~"failed|dropped"}[10m])) > 0
          or (min_over_time(yagpcc_webhook_notifications_waiting[5m]) > 0 and yagpcc_webhook_notifications_waiting offset 5m > 0)
        annotations:
          summary: Notifications have not reached the webhook; see the agent's log
