# Prometheus alert rules. Scrape the port named `metrics` of every gpuctl pod.
groups:
- name: gpuctl
  rules:
  - alert: GpuctlNoActiveReplica
    expr: absent(gpuctl_active == 1)
    for: 3m
    labels: {severity: critical}
    annotations: {summary: No replica binds GPU pods. Check the gpuctl-scheduler pods.}
  - alert: GpuctlCardOverbooked
    expr: max(gpuctl_overbooked_cards) > 0
    for: 5m
    labels: {severity: critical}
    annotations: {summary: A card is promised more than it has. Run gpuctl audit.}
  - alert: GpuctlGuaranteeNotMet
    expr: max by (queue) (gpuctl_guarantee_wait_seconds) > 600
    for: 3m
    labels: {severity: warning}
    annotations:
      summary: "{{ $labels.queue }} waits within its guarantee. See kubectl get gpuqueues."
  - alert: GpuctlQueueOverLimit
    expr: >-
      max by (queue) (gpuctl_queue_cards{kind="used"})
      > max by (queue) (gpuctl_queue_cards{kind="limit"})
    for: 1h
    labels: {severity: warning}
    annotations:
      summary: "{{ $labels.queue }} is over its limit. It was lowered, or a rollout has stalled."
  - alert: GpuctlEvictedInVain
    expr: sum(increase(gpuctl_unused_rooms_total[1h])) > 0
    labels: {severity: warning}
    annotations: {summary: Pods were evicted for one that did not start. Run gpuctl status.}
  - alert: GpuctlGroupBroken
    expr: max by (namespace) (gpuctl_groups{state="broken"}) > 0
    for: 5m
    labels: {severity: warning}
    annotations:
      summary: A group in {{ $labels.namespace }} holds cards below its minimum. Run gpuctl explain.
  - alert: GpuctlNodeBlocked
    expr: max(gpuctl_unsettled_pods) > 0
    for: 10m
    labels: {severity: warning}
    annotations: {summary: A running GPU pod has no record and blocks its node. Run gpuctl audit.}
  - alert: GpuctlCardUnhealthy
    expr: gpuctl_card_healthy == 0
    for: 5m
    labels: {severity: warning}
    annotations:
      summary: GPU {{ $labels.gpu }} of {{ $labels.node }} is out. See kubectl get gpus -o wide.
  - alert: GpuctlAgentSilent
    expr: max(gpuctl_nodes{ready="false"}) > 0 or max(gpuctl_heartbeats_stalled) > 0
    for: 5m
    labels: {severity: warning}
    annotations: {summary: Agents do not renew their Leases. See kubectl get gpunodes.}
  - alert: GpuctlNoController
    expr: absent(gpuctl_controller_leading == 1)
    for: 5m
    labels: {severity: warning}
    annotations: {summary: No controller leads. Check the gpuctl-controller pods.}
  - alert: GpuctlMemoryOveruse
    expr: gpuctl_container_used_memory_bytes > gpuctl_container_booked_memory_bytes
    for: 5m
    labels: {severity: warning}
    annotations:
      summary: "{{ $labels.namespace }}/{{ $labels.pod }} uses more GPU memory than it booked."
  - alert: GpuctlCertificateExpiring
    expr: gpuctl_certificate_expiry_timestamp_seconds - time() < 7 * 86400
    for: 1h
    labels: {severity: warning}
    annotations: {summary: The webhook's certificate expires within a week.}
  - alert: GpuctlPodsPending
    expr: sum by (namespace, reason) (gpuctl_pending_pods{reason!="gated"}) > 0
    for: 1h
    labels: {severity: info}
    annotations:
      summary: GPU pods wait in {{ $labels.namespace }} ({{ $labels.reason }}). Run gpuctl explain.
  - alert: GpuctlUseOutsideQueues
    expr: >-
      sum by (namespace) (increase(gpuctl_card_seconds_total{queue=""}[1d])) > 24 * 3600
      and on () count(gpuctl_card_seconds_total{queue!=""})
    labels: {severity: info}
    annotations:
      summary: "{{ $labels.namespace }} is in no GpuQueue, and held more than a card for a day."
