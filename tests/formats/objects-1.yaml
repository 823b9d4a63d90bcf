apiVersion: v1
kind: Node
metadata: {name: n}
---
apiVersion: gpuctl.io/v1alpha1
kind: GpuNode
metadata:
  name: n
  annotations: {gpuctl.io/cordon-reasons: '{"GPU-b": "fan"}'}
spec:
  disabledDevices: [GPU-b]
status:
  conditions:
  - {type: Ready, status: 'True'}
  devices:
  - uuid: GPU-a
    index: 0
    model: NVIDIA A100-SXM4-80GB
    memoryMiB: 81100
    healthy: true
    reservedMiB: 820
    numaNode: 0
    slots: 32
    enforcement: mig
    mig:
      profiles:
      - name: 1g.10gb
        memoryMiB: 9728
        computeSlices: 1
        size: 1
        starts: [0, 1, 2, 3, 4, 5, 6]
        max: 7
      occupied:
      - {profile: 1g.10gb, start: 0, size: 1}
  - {uuid: GPU-b, index: 1, model: NVIDIA A100-SXM4-80GB, memoryMiB: 81100, healthy: false, reservedMiB: 820,
    foreignMemoryMiB: 128, fault: Xid 94, numaNode: 0, slots: 32, enforcement: cgroup}
  links:
  - [X, PHB]
  - [PHB, X]
  ownSlices: 1
---
apiVersion: v1
kind: Pod
metadata:
  name: p
  namespace: ml
  uid: u
  annotations: {gpuctl.io/mig: 1g.10gb, gpuctl.io/allocation: '{"version": 1, "podUID": "u", "node": "n",
      "time": "2026-01-02T03:04:05.000006Z", "containers": {"main": [{"uuid": "GPU-a", "memoryMiB": 9728,
      "compute": 14, "mig": {"profile": "1g.10gb", "start": 6, "size": 1}}]}}'}
spec:
  nodeName: n
  containers:
  - name: main
    resources:
      limits: {gpuctl.io/gpu: '1'}
---
apiVersion: gpuctl.io/v1alpha1
kind: GpuPod
metadata:
  namespace: ml
  name: p
  ownerReferences:
  - {apiVersion: v1, kind: Pod, name: p, uid: u}
spec: {podUID: u, nodeName: n}
status:
  state: Holding
  message: ''
  containers:
  - name: main
    devices:
    - uuid: GPU-a
      memoryMiB: 9728
      compute: 14
      mig: {profile: 1g.10gb, start: 6, size: 1}
      migUUID: MIG-1
      enforcement: mig
      usedMemoryMiB: 900
      utilization: 7
    containerID: containerd://c
