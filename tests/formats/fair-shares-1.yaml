apiVersion: gpuctl.io/v1alpha1
kind: GpuQueue
metadata: {name: research}
spec:
  parent: science
  weight: 3
  reclaim: FairShare
  namespaces: [research]
  users: {label: owner, limit: 2}
  idle: {afterSeconds: 3600, action: Reclaim}
  quotas: [{guaranteed: 4}]
status:
  history:
    time: "2026-01-02T03:04:05Z"
    entries:
    - {of: [], mean: 1.5, cards: 2}
    - {of: ["@ann"], mean: 0.25, cards: 0}
    - {of: [no queue], mean: 3, cards: 1}
---
apiVersion: v1
kind: Pod
metadata:
  name: notebook-0
  namespace: research
  uid: 0b6f3c1e
  annotations:
    gpuctl.io/guest: "true"
    gpuctl.io/on-kept-cards: 0b6f3c1e
    gpuctl.io/waits-behind: 77aa01c2
spec:
  nodeName: a
  containers: [{name: main, resources: {limits: {gpuctl.io/gpu: "1"}}}]
