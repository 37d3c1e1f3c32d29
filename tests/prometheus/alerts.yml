# Cases for `promtool test rules`. In each, the instance `hit` must fire its alert, and no instance `near…` may.
rule_files:
  - ../../contrib/prometheus-alerts.yml
evaluation_interval: 1m
tests:
  - name: YagpccSessionsBlocked
    interval: 1m
    input_series:
      - series: 'yagpcc_sessions{job="db",instance="hit",state="blocked"}'
        values: 2x9
      - series: 'yagpcc_sessions{job="db",instance="near",state="blocked"}'
        values: 2 2 2 0 2 2
      - series: 'yagpcc_sessions{job="db",instance="near",state="waiting"}'
        values: 2x9
    alert_rule_test:
      - { alertname: YagpccSessionsBlocked, eval_time: 4m, exp_alerts: [] }
      - alertname: YagpccSessionsBlocked
        eval_time: 5m
        exp_alerts:
          - exp_labels: { job: db, instance: hit, state: blocked }
            exp_annotations:
              summary: "2 sessions wait for locks; see `yagpcc sessions --state blocked`"

  - name: YagpccManyErrors
    interval: 1m
    input_series:
      - series: 'yagpcc_statements_total{job="db",instance="hit",status="error"}'
        values: 0+6x20
      - series: 'yagpcc_statements_total{job="db",instance="hit",status="done"}'
        values: 0+94x20
      - series: 'yagpcc_statements_total{job="db",instance="near",status="error"}'
        values: 0+4x20
      - series: 'yagpcc_statements_total{job="db",instance="near",status="done"}'
        values: 0+96x20
    alert_rule_test:
      - { alertname: YagpccManyErrors, eval_time: 10m, exp_alerts: [] }
      - alertname: YagpccManyErrors
        eval_time: 11m
        exp_alerts:
          - exp_labels: { job: db, instance: hit }
            exp_annotations:
              summary: "Over 5% of statements fail; see `yagpcc history top --sort failures`"

  - name: YagpccHeavySpill
    interval: 1m
    input_series:
      - series: 'yagpcc_spill_bytes_total{job="db",instance="hit",database="shop",user="etl"}'
        values: 0+6100000000x30
      - series: 'yagpcc_spill_bytes_total{job="db",instance="near",database="shop",user="etl"}'
        values: 0+5900000000x30
    alert_rule_test:
      - { alertname: YagpccHeavySpill, eval_time: 15m, exp_alerts: [] }
      - alertname: YagpccHeavySpill
        eval_time: 25m
        exp_alerts:
          - exp_labels: { job: db, instance: hit, database: shop, user: etl }
            exp_annotations:
              summary: "etl spills over 100 MB/s in shop"

  - name: YagpccRetransmits
    interval: 1m
    input_series:
      - series: 'yagpcc_interconnect_retransmits_total{job="db",instance="hit",user="a"}'
        values: 0+3100x20
      - series: 'yagpcc_interconnect_retransmits_total{job="db",instance="hit",user="b"}'
        values: 0+3100x20
      - series: 'yagpcc_interconnect_retransmits_total{job="db",instance="near",user="a"}'
        values: 0+5900x20
    alert_rule_test:
      - { alertname: YagpccRetransmits, eval_time: 10m, exp_alerts: [] }
      - alertname: YagpccRetransmits
        eval_time: 18m
        exp_alerts:
          - exp_labels: { job: db, instance: hit }
            exp_annotations:
              summary: "The interconnect is losing packets"

  - name: YagpccDown
    interval: 1m
    input_series:
      - series: 'up{job="db",instance="hit"}'
        values: 1 0x20
      - series: 'yagpcc_build_info{job="db",instance="hit",version="1"}'
        values: 1 stale
      - series: 'up{instance="hit",job="yagpcc"}'
        values: 1 0x20
      - series: 'yagpcc_servers{instance="hit",job="serverless"}'
        values: 1 0x20
      - series: 'yagpcc_disconnected_servers{instance="hit",job="disconnected"}'
        values: 0 1x20
      - series: 'up{job="db",instance="near_no_agent"}'
        values: 0x20
      - series: 'up{instance="near_back",job="yagpcc"}'
        values: 0 0 0 0 1x20
      - series: 'yagpcc_servers{job="db",instance="near_well"}'
        values: 1x20
      - series: 'yagpcc_disconnected_servers{job="db",instance="near_well"}'
        values: 0x20
    alert_rule_test:
      - { alertname: YagpccDown, eval_time: 5m, exp_alerts: [] }
      - alertname: YagpccDown
        eval_time: 12m
        exp_alerts:
          - exp_labels: { job: db, instance: hit }
            exp_annotations:
              summary: "The agent is down, or cannot see its server; see `yagpcc doctor`"
          - exp_labels: { job: yagpcc, instance: hit }
            exp_annotations:
              summary: "The agent is down, or cannot see its server; see `yagpcc doctor`"
          - exp_labels: { job: serverless, instance: hit }
            exp_annotations:
              summary: "The agent is down, or cannot see its server; see `yagpcc doctor`"
          - exp_labels: { job: disconnected, instance: hit }
            exp_annotations:
              summary: "The agent is down, or cannot see its server; see `yagpcc doctor`"

  - name: YagpccServerDown
    interval: 1m
    input_series:
      - series: 'yagpcc_server_up{job="db",instance="hit",host="h",server="PostgreSQL",data_directory="/d"}'
        values: 0x5
      - series: 'yagpcc_server_up{job="db",instance="near",host="h",server="PostgreSQL",data_directory="/d"}'
        values: 0 1 0
    alert_rule_test:
      - { alertname: YagpccServerDown, eval_time: 1m, exp_alerts: [] }
      - alertname: YagpccServerDown
        eval_time: 2m
        exp_alerts:
          - exp_labels: { job: db, instance: hit, host: h, server: PostgreSQL, data_directory: "/d" }
            exp_annotations:
              summary: "PostgreSQL in /d on h is down"

  - name: YagpccFiguresIncomplete
    interval: 1m
    input_series:
      - series: 'yagpcc_server_problem{job="db",instance="hit",host="h",server="PostgreSQL",data_directory="/d",kind="audit"}'
        values: 1 0 0 1 0 0 1 0 0 1 0
      - series: 'yagpcc_server_problem{job="db",instance="near_brief",host="h",server="PostgreSQL",data_directory="/d",kind="audit"}'
        values: 1 1 1 0x10
      - series: 'yagpcc_server_problem{job="db",instance="near_down",host="h",server="PostgreSQL",data_directory="/d",kind="down"}'
        values: 1x10
    alert_rule_test:
      - { alertname: YagpccFiguresIncomplete, eval_time: 9m, exp_alerts: [] }
      - alertname: YagpccFiguresIncomplete
        eval_time: 10m
        exp_alerts:
          - exp_labels: { job: db, instance: hit, host: h, server: PostgreSQL, data_directory: "/d", kind: audit }
            exp_annotations:
              summary: "The figures of PostgreSQL on h are incomplete (audit); see `yagpcc doctor`"

  - name: YagpccHostMissing
    interval: 1m
    input_series:
      - series: 'yagpcc_host_up{job="db",instance="hit",host="a"}'
        values: 0x5
      - series: 'yagpcc_host_lag_seconds{job="db",instance="hit",host="b"}'
        values: 31x5
      - series: 'yagpcc_host_up{job="db",instance="near",host="a"}'
        values: 1x5
      - series: 'yagpcc_host_lag_seconds{job="db",instance="near",host="a"}'
        values: 30x5
    alert_rule_test:
      - { alertname: YagpccHostMissing, eval_time: 1m, exp_alerts: [] }
      - alertname: YagpccHostMissing
        eval_time: 2m
        exp_alerts:
          - exp_labels: { job: db, instance: hit, host: a }
            exp_annotations:
              summary: "Figures lack the part of a; see `yagpcc cluster`"
          - exp_labels: { job: db, instance: hit, host: b }
            exp_annotations:
              summary: "Figures lack the part of b; see `yagpcc cluster`"

  - name: YagpccDropping
    interval: 1m
    input_series:
      - series: 'yagpcc_host_dropped_records_total{job="db",instance="hit",host="a"}'
        values: 0+1x30
      - series: 'yagpcc_host_dropped_records_total{job="db",instance="near",host="a"}'
        values: 0+1000x8 8000x22
    alert_rule_test:
      - { alertname: YagpccDropping, eval_time: 20m, exp_alerts: [] }
      - alertname: YagpccDropping
        eval_time: 21m
        exp_alerts:
          - exp_labels: { job: db, instance: hit, host: a }
            exp_annotations:
              summary: "The agent on a keeps dropping records"

  - name: YagpccHistoryLosingRecords
    interval: 1m
    input_series:
      - series: 'yagpcc_history_dropped_records_total{job="db",instance="hit"}'
        values: 0 0 1
      - series: 'yagpcc_history_rejected_records_total{job="db",instance="hit"}'
        values: 0x2
      - series: 'yagpcc_history_dropped_records_total{instance="hit",job="rejecting"}'
        values: 0x2
      - series: 'yagpcc_history_rejected_records_total{instance="hit",job="rejecting"}'
        values: 0 0 1
      - series: 'yagpcc_history_dropped_records_total{job="db",instance="near"}'
        values: 7x2
      - series: 'yagpcc_history_rejected_records_total{job="db",instance="near"}'
        values: 7x2
    alert_rule_test:
      - { alertname: YagpccHistoryLosingRecords, eval_time: 1m, exp_alerts: [] }
      - alertname: YagpccHistoryLosingRecords
        eval_time: 2m
        exp_alerts:
          - exp_labels: { job: db, instance: hit }
            exp_annotations:
              summary: "History has dropped records, or its database has refused some; see `yagpcc history status`"
          - exp_labels: { job: rejecting, instance: hit }
            exp_annotations:
              summary: "History has dropped records, or its database has refused some; see `yagpcc history status`"

  - name: YagpccHistoryFailing
    interval: 1m
    input_series:
      - series: 'yagpcc_history_failing{job="db",instance="hit"}'
        values: 1x5
      - series: 'yagpcc_history_failing{job="db",instance="near"}'
        values: 1x4 0
    alert_rule_test:
      - { alertname: YagpccHistoryFailing, eval_time: 4m, exp_alerts: [] }
      - alertname: YagpccHistoryFailing
        eval_time: 5m
        exp_alerts:
          - exp_labels: { job: db, instance: hit }
            exp_annotations:
              summary: "History is not being written; see `yagpcc history status`"

  # The culprit changes while the alert is pending, and the agent's other server has a culprit of its own.
  - name: YagpccLongStatement
    interval: 1m
    input_series:
      - series: 'yagpcc_longest_statement_seconds{job="db",instance="hit",host="h",data_directory="/d"}'
        values: 3601 3660
      - series: 'yagpcc_longest_statement_info{job="db",instance="hit",host="h",data_directory="/d",database="shop",user="app",session="2",key="1-2-3"}'
        values: 1 stale
      - series: 'yagpcc_longest_statement_info{job="db",instance="hit",host="h",data_directory="/d",database="shop",user="etl",session="7",key="1-7-9"}'
        values: _ 1
      - series: 'yagpcc_longest_statement_info{job="db",instance="hit",host="h",data_directory="/other",database="shop",user="etl",session="5",key="5-5-5"}'
        values: 1 1
      - series: 'yagpcc_longest_statement_seconds{job="db",instance="near",host="h",data_directory="/d"}'
        values: 3600 3600
      - series: 'yagpcc_longest_statement_info{job="db",instance="near",host="h",data_directory="/d",database="shop",user="etl",session="4",key="4-4-4"}'
        values: 1 1
    alert_rule_test:
      - { alertname: YagpccLongStatement, eval_time: 0m, exp_alerts: [] }
      - alertname: YagpccLongStatement
        eval_time: 1m
        exp_alerts:
          - exp_labels: { job: db, instance: hit, host: h, data_directory: "/d" }
            exp_annotations:
              summary: "A statement has run for 1h 1m 0s on h: etl in shop; see `yagpcc query 1-7-9`"

  # No statement has been seen of the second session.
  - name: YagpccOldTransaction
    interval: 1m
    input_series:
      - series: 'yagpcc_oldest_transaction_seconds{job="db",instance="hit",host="h",data_directory="/d"}'
        values: 7201 7260
      - series: 'yagpcc_oldest_transaction_info{job="db",instance="hit",host="h",data_directory="/d",database="shop",user="etl",session="7",key="1-7-9"}'
        values: 1 1
      - series: 'yagpcc_oldest_transaction_seconds{job="db",instance="hit",host="h",data_directory="/other"}'
        values: 7201 7260
      - series: 'yagpcc_oldest_transaction_info{job="db",instance="hit",host="h",data_directory="/other",database="shop",user="app",session="8"}'
        values: 1 1
      - series: 'yagpcc_oldest_transaction_seconds{job="db",instance="near",host="h",data_directory="/d"}'
        values: 7200 7200
    alert_rule_test:
      - { alertname: YagpccOldTransaction, eval_time: 0m, exp_alerts: [] }
      - alertname: YagpccOldTransaction
        eval_time: 1m
        exp_alerts:
          - exp_labels: { job: db, instance: hit, host: h, data_directory: "/d" }
            exp_annotations:
              summary: "A transaction has been open for 2h 1m 0s on h: session 7 of etl in shop; see `yagpcc query 1-7-9`"
          - exp_labels: { job: db, instance: hit, host: h, data_directory: "/other" }
            exp_annotations:
              summary: "A transaction has been open for 2h 1m 0s on h: session 8 of app in shop"

  - name: YagpccLongLockWait
    interval: 1m
    input_series:
      - series: 'yagpcc_longest_lock_wait_seconds{job="db",instance="hit",host="h",data_directory="/d"}'
        values: 301 361
      - series: 'yagpcc_longest_lock_wait_info{job="db",instance="hit",host="h",data_directory="/d",database="shop",user="etl",session="7",key="1-7-9",blocker="4"}'
        values: 1 1
      - series: 'yagpcc_longest_lock_wait_seconds{job="db",instance="near",host="h",data_directory="/d"}'
        values: 300 300
    alert_rule_test:
      - { alertname: YagpccLongLockWait, eval_time: 0m, exp_alerts: [] }
      - alertname: YagpccLongLockWait
        eval_time: 1m
        exp_alerts:
          - exp_labels: { job: db, instance: hit, host: h, data_directory: "/d" }
            exp_annotations:
              summary: "A statement has waited 6m 1s for a lock on h: etl in shop, behind session 4; see `yagpcc query 1-7-9`"

  # The alert fires without a culprit too.
  - name: YagpccLargeSpill
    interval: 1m
    input_series:
      - series: 'yagpcc_largest_spill_bytes{job="db",instance="hit",host="h",data_directory="/d"}'
        values: 54760833024x1
      - series: 'yagpcc_largest_spill_info{job="db",instance="hit",host="h",data_directory="/d",database="shop",user="etl",session="7",key="1-7-9"}'
        values: 1 1
      - series: 'yagpcc_largest_spill_bytes{job="db",instance="hit",host="h",data_directory="/other"}'
        values: 54760833024x1
      - series: 'yagpcc_largest_spill_bytes{job="db",instance="near",host="h",data_directory="/d"}'
        values: 53687091200x1
    alert_rule_test:
      - { alertname: YagpccLargeSpill, eval_time: 0m, exp_alerts: [] }
      - alertname: YagpccLargeSpill
        eval_time: 1m
        exp_alerts:
          - exp_labels: { job: db, instance: hit, host: h, data_directory: "/d" }
            exp_annotations:
              summary: "A statement has spilled 51GiB on h: etl in shop; see `yagpcc query 1-7-9`"
          - exp_labels: { job: db, instance: hit, host: h, data_directory: "/other" }
            exp_annotations:
              summary: "A statement has spilled 51GiB on h"

  - name: YagpccLongQueue
    interval: 1m
    input_series:
      - series: 'yagpcc_queue_length{job="db",instance="hit",kind="group",queue="reports"}'
        values: 21x10
      - series: 'yagpcc_queue_length{job="db",instance="near",kind="group",queue="reports"}'
        values: 20x10
    alert_rule_test:
      - { alertname: YagpccLongQueue, eval_time: 9m, exp_alerts: [] }
      - alertname: YagpccLongQueue
        eval_time: 10m
        exp_alerts:
          - exp_labels: { job: db, instance: hit, kind: group, queue: reports }
            exp_annotations:
              summary: "21 sessions wait in the resource group reports; see `yagpcc sessions --state waiting`"

  - name: YagpccLongQueueWait
    interval: 1m
    input_series:
      - series: 'yagpcc_queue_longest_wait_seconds{job="db",instance="hit",kind="group",queue="reports"}'
        values: 901 961
      - series: 'yagpcc_queue_longest_wait_seconds{job="db",instance="near",kind="group",queue="reports"}'
        values: 900 900
    alert_rule_test:
      - { alertname: YagpccLongQueueWait, eval_time: 0m, exp_alerts: [] }
      - alertname: YagpccLongQueueWait
        eval_time: 1m
        exp_alerts:
          - exp_labels: { job: db, instance: hit, kind: group, queue: reports }
            exp_annotations:
              summary: "A session has waited 16m 1s in the resource group reports; see `yagpcc sessions --state waiting`"

  - name: YagpccContention
    interval: 1m
    input_series:
      - series: 'yagpcc_active_sessions{job="db",instance="hit",host="h",wait="LWLock"}'
        values: 21x5
      - series: 'yagpcc_active_sessions{job="db",instance="near",host="h",wait="LWLock"}'
        values: 20x5
      - series: 'yagpcc_active_sessions{job="db",instance="near",host="h",wait="CPU"}'
        values: 99x5
    alert_rule_test:
      - { alertname: YagpccContention, eval_time: 4m, exp_alerts: [] }
      - alertname: YagpccContention
        eval_time: 5m
        exp_alerts:
          - exp_labels: { job: db, instance: hit, host: h, wait: LWLock }
            exp_annotations:
              summary: "21 sessions are in waits of the type LWLock on h; see `yagpcc history load`"

  - name: YagpccSegmentSkew
    interval: 1m
    input_series:
      - series: 'yagpcc_segment_cpu_seconds_total{job="db",instance="hit",segment="0",segment_host="sdw"}'
        values: 0+62x45
      - series: 'yagpcc_segment_cpu_seconds_total{job="db",instance="hit",segment="1",segment_host="sdw"}'
        values: 0+20x45
      - series: 'yagpcc_segment_cpu_seconds_total{job="db",instance="near_even",segment="0",segment_host="sdw"}'
        values: 0+58x45
      - series: 'yagpcc_segment_cpu_seconds_total{job="db",instance="near_even",segment="1",segment_host="sdw"}'
        values: 0+20x45
      - series: 'yagpcc_segment_cpu_seconds_total{job="db",instance="near_even",segment="-1",segment_host="sdw"}'
        values: 0+600x45
      - series: 'yagpcc_segment_cpu_seconds_total{job="db",instance="near_idle",segment="0",segment_host="sdw"}'
        values: 0+29x45
      - series: 'yagpcc_segment_cpu_seconds_total{job="db",instance="near_idle",segment="1",segment_host="sdw"}'
        values: 0+0x45
    alert_rule_test:
      - { alertname: YagpccSegmentSkew, eval_time: 30m, exp_alerts: [] }
      - alertname: YagpccSegmentSkew
        eval_time: 45m
        exp_alerts:
          - exp_labels: { job: db, instance: hit, segment: "0", segment_host: sdw }
            exp_annotations:
              summary: "Segment 0 on sdw uses over 1.5 times the CPU of the mean segment; see `yagpcc queries`"

  - name: YagpccCostlyShape
    interval: 1m
    input_series:
      - series: 'yagpcc_shape_cpu_seconds_total{job="db",instance="hit",query_id="42"}'
        values: 0+245x30
      - series: 'yagpcc_host_cpus{job="db",instance="hit",host="a"}'
        values: 8x30
      - series: 'yagpcc_shape_cpu_seconds_total{job="db",instance="near",query_id="42"}'
        values: 0+235x30
      - series: 'yagpcc_shape_cpu_seconds_total{job="db",instance="near",query_id="(other)"}'
        values: 0+245x30
      - series: 'yagpcc_host_cpus{job="db",instance="near",host="a"}'
        values: 4x30
      - series: 'yagpcc_host_cpus{job="db",instance="near",host="b"}'
        values: 4x30
    alert_rule_test:
      - { alertname: YagpccCostlyShape, eval_time: 20m, exp_alerts: [] }
      - alertname: YagpccCostlyShape
        eval_time: 30m
        exp_alerts:
          - exp_labels: { job: db, instance: hit, query_id: "42" }
            exp_annotations:
              summary: "One shape uses over half of all CPUs; see `yagpcc history top --query-id 42`"

  - name: YagpccRuleStoppedQueries
    interval: 1m
    input_series:
      - series: 'yagpcc_rule_hits_total{job="db",instance="hit",rule="slow",action="cancel",outcome="done"}'
        values: 0 0 1
      - series: 'yagpcc_rule_hits_total{job="db",instance="near",rule="slow",action="cancel",outcome="dry_run"}'
        values: 0 0 1
      - series: 'yagpcc_rule_hits_total{job="db",instance="near",rule="slow",action="notify",outcome="done"}'
        values: 0 0 1
      - series: 'yagpcc_rule_hits_total{job="db",instance="near",rule="slow",action="terminate",outcome="done"}'
        values: 5 5 5
    alert_rule_test:
      - { alertname: YagpccRuleStoppedQueries, eval_time: 1m, exp_alerts: [] }
      - alertname: YagpccRuleStoppedQueries
        eval_time: 2m
        exp_alerts:
          - exp_labels: { job: db, instance: hit, rule: slow, action: cancel, outcome: done }
            exp_annotations:
              summary: "The rule slow has had to cancel in the last 10 minutes"

  - name: YagpccRuleFailing
    interval: 1m
    input_series:
      - series: 'yagpcc_rule_hits_total{job="db",instance="hit",rule="slow",action="move",outcome="failed"}'
        values: 0 0 1
      - series: 'yagpcc_rule_hits_total{job="db",instance="near",rule="slow",action="move",outcome="limited"}'
        values: 0 0 1
      - series: 'yagpcc_rule_hits_total{job="db",instance="near",rule="slow",action="move",outcome="failed"}'
        values: 5 5 5
    alert_rule_test:
      - { alertname: YagpccRuleFailing, eval_time: 1m, exp_alerts: [] }
      - alertname: YagpccRuleFailing
        eval_time: 2m
        exp_alerts:
          - exp_labels: { job: db, instance: hit, rule: slow, action: move, outcome: failed }
            exp_annotations:
              summary: "The rule slow has failed to move; see the agent's log"

  - name: YagpccRulesLimited
    interval: 1m
    input_series:
      - series: 'yagpcc_rules_limited{job="db",instance="hit"}'
        values: 0x6 1 0 0
      - series: 'yagpcc_rules_limited{job="db",instance="near"}'
        values: 0 1 0x8
    alert_rule_test:
      - { alertname: YagpccRulesLimited, eval_time: 0m, exp_alerts: [] }
      - alertname: YagpccRulesLimited
        eval_time: 9m
        exp_alerts:
          - exp_labels: { job: db, instance: hit }
            exp_annotations:
              summary: "Rules have passed their limit of actions a minute, and past it they only notify"

  - name: YagpccRulesReloadFailed
    interval: 1m
    input_series:
      - series: 'yagpcc_rules_reload_failed{job="db",instance="hit"}'
        values: 1x5
      - series: 'yagpcc_rules_reload_failed{job="db",instance="near"}'
        values: 1x4 0
    alert_rule_test:
      - { alertname: YagpccRulesReloadFailed, eval_time: 4m, exp_alerts: [] }
      - alertname: YagpccRulesReloadFailed
        eval_time: 5m
        exp_alerts:
          - exp_labels: { job: db, instance: hit }
            exp_annotations:
              summary: "The changed rules were refused, so the old ones are in force; see the agent's log"

  - name: YagpccWebhookFailing, while notifications wait
    interval: 1m
    input_series:
      - series: 'yagpcc_webhook_notifications_waiting{job="db",instance="hit"}'
        values: 1 1 2 2 2 2 2
      - series: 'yagpcc_webhook_notifications_waiting{job="db",instance="near"}'
        values: 1 1 1 0 1 1 1
    alert_rule_test:
      - { alertname: YagpccWebhookFailing, eval_time: 4m, exp_alerts: [] }
      - alertname: YagpccWebhookFailing
        eval_time: 6m
        exp_alerts:
          - exp_labels: { job: db, instance: hit }
            exp_annotations:
              summary: "Notifications have not reached the webhook; see the agent's log"

  - name: YagpccWebhookFailing
    interval: 1m
    input_series:
      - series: 'yagpcc_webhook_notifications_total{job="db",instance="hit",outcome="failed"}'
        values: 0 0 0
      - series: 'yagpcc_webhook_notifications_total{job="db",instance="hit",outcome="dropped"}'
        values: 0 0 1
      - series: 'yagpcc_webhook_notifications_total{job="db",instance="near",outcome="sent"}'
        values: 0 5 9
      - series: 'yagpcc_webhook_notifications_total{job="db",instance="near",outcome="failed"}'
        values: 3 3 3
    alert_rule_test:
      - { alertname: YagpccWebhookFailing, eval_time: 1m, exp_alerts: [] }
      - alertname: YagpccWebhookFailing
        eval_time: 2m
        exp_alerts:
          - exp_labels: { job: db, instance: hit }
            exp_annotations:
              summary: "Notifications have not reached the webhook; see the agent's log"
