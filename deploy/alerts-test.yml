# promtool test rules deploy/alerts-test.yml
#
# Each alert is silent after 9 minutes, while all is well, and fires after 30.
rule_files: [alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="keylane",instance="a"}', values: 1+0x9 0+0x40}
    alert_rule_test:
      - {alertname: KeylaneDown, eval_time: 9m}
      - alertname: KeylaneDown
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical, job: keylane, instance: a}
            exp_annotations: {summary: "a does not answer"}
  - interval: 1m
    input_series:
      - {series: 'keylane_ready{instance="a"}', values: 1+0x9 0+0x40}
    alert_rule_test:
      - {alertname: KeylaneNotReady, eval_time: 9m}
      - alertname: KeylaneNotReady
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a}
            exp_annotations: {summary: "a cannot answer requests"}
  - interval: 1m
    input_series:
      - {series: 'keylane_disk_full{instance="a"}', values: 0+0x9 1+0x40}
    alert_rule_test:
      - {alertname: KeylaneDiskFull, eval_time: 9m}
      - alertname: KeylaneDiskFull
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a}
            exp_annotations: {summary: "a refuses pushes for lack of disk"}
  - interval: 1m
    input_series:
      - {series: 'keylane_ready_keys{queue="q"}', values: 0+0x9 5+0x40}
      - {series: 'keylane_workers{queue="q"}', values: 0+0x50}
      - {series: 'keylane_delivered_events_total{queue="q"}', values: 7+0x50}
    alert_rule_test:
      - {alertname: KeylaneNoWorkers, eval_time: 9m}
      - alertname: KeylaneNoWorkers
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical, queue: q}
            exp_annotations: {summary: "Nobody works on q"}
  - interval: 1m
    input_series:
      - {series: 'keylane_oldest_age_seconds{queue="q"}', values: 0+60x50}
    alert_rule_test:
      - {alertname: KeylaneBacklogOld, eval_time: 9m}
      - alertname: KeylaneBacklogOld
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, queue: q}
            exp_annotations: {summary: "An event of q has waited over 15 minutes"}
  - interval: 1m
    input_series:
      - {series: 'keylane_outbox_oldest_age_seconds{queue="q"}', values: 0+60x50}
    alert_rule_test:
      - {alertname: KeylaneOutboxOld, eval_time: 9m}
      - alertname: KeylaneOutboxOld
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, queue: q}
            exp_annotations: {summary: "An event of q has waited over 15 minutes for another queue"}
  - interval: 1m
    input_series:
      - {series: 'keylane_held_keys{queue="q"}', values: 0+0x9 2+0x40}
    alert_rule_test:
      - {alertname: KeylaneKeysHeld, eval_time: 9m}
      - alertname: KeylaneKeysHeld
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, queue: q}
            exp_annotations: {summary: "Keys of q have stopped at a failing event"}
  - interval: 1m
    input_series:
      - {series: 'keylane_dead_lettered_events_total{queue="q"}', values: 0+0x24 1+0x25}
    alert_rule_test:
      - {alertname: KeylaneDeadLetters, eval_time: 9m}
      - alertname: KeylaneDeadLetters
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, queue: q}
            exp_annotations: {summary: "Events of q went to the dead letters"}
  - interval: 1m
    input_series:
      - {series: 'keylane_refused_events_total{queue="q"}', values: 0+0x9 1+5x40}
    alert_rule_test:
      - {alertname: KeylanePushesRefused, eval_time: 9m}
      - alertname: KeylanePushesRefused
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, queue: q}
            exp_annotations: {summary: "q refuses events"}
  - interval: 1m
    input_series:
      - {series: 'keylane_lost_leases_total{queue="q"}', values: 0+1x9 20+50x40}
      - {series: 'keylane_leases_total{queue="q"}', values: 0+1000x50}
    alert_rule_test:
      - {alertname: KeylaneLeasesLost, eval_time: 9m}
      - alertname: KeylaneLeasesLost
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, queue: q}
            exp_annotations: {summary: "Workers of q lose over 1% of their leases"}
  - interval: 1m
    input_series:
      - {series: 'keylane_busy_connections{instance="a"}', values: 50+0x9 95+0x40}
      - {series: 'keylane_max_connections{instance="a"}', values: 100+0x50}
    alert_rule_test:
      - {alertname: KeylaneConnectionsHigh, eval_time: 9m}
      - alertname: KeylaneConnectionsHigh
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: "a is near its limit of connections"}
  - interval: 1m
    input_series:
      - {series: 'keylane_connections_closed_total{instance="a",reason="idle"}', values: 0+1x50}
      - {series: 'keylane_connections_closed_total{instance="a",reason="unread"}', values: 0+0x24 1+0x25}
    alert_rule_test:
      - {alertname: KeylaneRepliesUnread, eval_time: 9m}
      - alertname: KeylaneRepliesUnread
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, reason: unread}
            exp_annotations: {summary: "a disconnected clients that did not read their replies"}
  - interval: 1m
    input_series:
      - {series: 'keylane_sweep_wakes_total{queue="q"}', values: 0+0x24 1+0x25}
    alert_rule_test:
      - {alertname: KeylaneSweepWokeLanes, eval_time: 9m}
      - alertname: KeylaneSweepWokeLanes
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: info, queue: q}
            exp_annotations: {summary: "A lane of q stood still without cause"}
  - interval: 1m
    input_series:
      - {series: 'keylane_rolled_back_replicas{instance="a"}', values: 0+0x9 1+0x40}
    alert_rule_test:
      - {alertname: KeylaneNodeRolledBack, eval_time: 9m}
      - alertname: KeylaneNodeRolledBack
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: "The disk of a was rolled back to an old copy"}
  - interval: 1m
    input_series:
      - {series: 'keylane_diverged_replicas{instance="a"}', values: 0+0x9 1+0x40}
    alert_rule_test:
      - {alertname: KeylaneEventsLost, eval_time: 9m}
      - alertname: KeylaneEventsLost
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a}
            exp_annotations: {summary: "A stopped node has confirmed changes that a lacks"}
