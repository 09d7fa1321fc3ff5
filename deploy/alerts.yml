# Prometheus alert rules. docs/monitoring.md says what to do about each.
groups:
  - name: keylane
    rules:
      - alert: KeylaneDown
        expr: up{job="keylane"} == 0
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.instance }} does not answer"}
      - alert: KeylaneNotReady
        expr: keylane_ready == 0
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.instance }} cannot answer requests"}
      - alert: KeylaneDiskFull
        expr: keylane_disk_full == 1
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.instance }} refuses pushes for lack of disk"}
      - alert: KeylaneShardUnavailable
        expr: keylane_unavailable_shards > 0
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "A shard of {{ $labels.queue }} has no leader"}
      - alert: KeylaneNodeRolledBack
        expr: keylane_rolled_back_replicas > 0
        labels: {severity: warning}
        annotations: {summary: "The disk of {{ $labels.instance }} was rolled back to an old copy"}
      - alert: KeylaneEventsLost
        expr: keylane_diverged_replicas > 0
        labels: {severity: critical}
        annotations: {summary: "A stopped node has confirmed changes that {{ $labels.instance }} lacks"}
      - alert: KeylaneNoWorkers
        expr: keylane_ready_keys > 0 and keylane_workers == 0 and rate(keylane_delivered_events_total[5m]) == 0 unless keylane_paused == 1
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "Nobody works on {{ $labels.queue }}"}
      - alert: KeylaneBacklogOld
        expr: keylane_oldest_age_seconds > 900 unless keylane_paused == 1
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "An event of {{ $labels.queue }} has waited over 15 minutes"}
      - alert: KeylaneOutboxOld
        expr: keylane_outbox_oldest_age_seconds > 900 unless keylane_paused == 1
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "An event of {{ $labels.queue }} has waited over 15 minutes for another queue"}
      - alert: KeylaneKeysHeld
        expr: keylane_held_keys > 0
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "Keys of {{ $labels.queue }} have stopped at a failing event"}
      - alert: KeylaneDeadLetters
        expr: increase(keylane_dead_lettered_events_total[15m]) > 0
        labels: {severity: warning}
        annotations: {summary: "Events of {{ $labels.queue }} went to the dead letters"}
      - alert: KeylanePushesRefused
        expr: rate(keylane_refused_events_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.queue }} refuses events"}
      - alert: KeylaneLeasesLost
        expr: rate(keylane_lost_leases_total[5m]) > 0.01 * rate(keylane_leases_total[5m])
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "Workers of {{ $labels.queue }} lose over 1% of their leases"}
      - alert: KeylaneConnectionsHigh
        expr: keylane_busy_connections > 0.9 * keylane_max_connections
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} is near its limit of connections"}
      - alert: KeylaneRepliesUnread
        expr: increase(keylane_connections_closed_total{reason="unread"}[15m]) > 0
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} disconnected clients that did not read their replies"}
      - alert: KeylaneSweepWokeLanes
        expr: increase(keylane_sweep_wakes_total[1h]) > 0
        labels: {severity: info}
        annotations: {summary: "A lane of {{ $labels.queue }} stood still without cause"}
