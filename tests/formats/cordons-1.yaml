apiVersion: v1
kind: Node
metadata:
  name: n
  annotations: {gpuctl.io/cordoned-cards: '{"GPU-b": "fan"}'}
---
apiVersion: gpuctl.io/v1alpha1
kind: GpuNode
metadata:
  name: n
  annotations: {gpuctl.io/cordon-reasons: '{"GPU-a": "upgrade", "GPU-b": "fan"}'}
spec:
  disabledDevices: [GPU-a, GPU-b]
  nodeCordon: {reason: upgrade, devices: [GPU-a]}
  clearedFaults: {GPU-a: '2026-01-01T00:00:00.000000Z'}
status:
  hasTenants: true
  devices:
  - {uuid: GPU-a, index: 0, model: Tesla T4, memoryMiB: 15360, healthy: false, fault: Xid 79,
    fatalSince: '2026-01-02T03:04:05.000006Z'}
  - {uuid: GPU-b, index: 1, model: Tesla T4, memoryMiB: 15360, healthy: true}
---
apiVersion: gpuctl.io/v1alpha1
kind: GpuPod
metadata: {namespace: ml, name: p}
spec: {podUID: u, nodeName: n}
status:
  state: Holding
  eviction: {reason: CardFault, message: Xid 79}
