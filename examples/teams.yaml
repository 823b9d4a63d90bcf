# Two teams on 16 cards. The service borrows 6. The training job waits, since its 12 cards are more
# than its team's guarantee. Make each 12 an 8, and it goes first.
apiVersion: gpuctl.io/v1alpha1
kind: GpuQueue
metadata: {name: research}
spec:
  namespaces: [research]
  minRuntimeSeconds: 300
  quotas:
  - {model: H100, guaranteed: 8, limit: 14}
---
apiVersion: gpuctl.io/v1alpha1
kind: GpuQueue
metadata: {name: search}
spec:
  namespaces: [search]
  quotas:
  - {guaranteed: 4}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: rank, namespace: search}
spec:
  replicas: 10
  selector: {matchLabels: {app: rank}}
  template:
    metadata: {labels: {app: rank}}
    spec:
      containers:
      - name: main
        image: example.com/rank
        resources: {limits: {gpuctl.io/gpu: 1}}
---
apiVersion: batch/v1
kind: Job
metadata: {name: train, namespace: research}
spec:
  parallelism: 12
  completions: 12
  template:
    metadata:
      labels: {gpuctl.io/group: train}
      annotations: {gpuctl.io/group-min: "12"}
    spec:
      restartPolicy: Never
      containers:
      - name: main
        image: example.com/train
        resources: {limits: {gpuctl.io/gpu: 1}}
---
apiVersion: v1
kind: Node
metadata: {name: h100-1}
---
apiVersion: gpuctl.io/v1alpha1
kind: GpuNode
metadata: {name: h100-1}
status:
  devices:
  - {uuid: GPU-1-0, index: 0, model: H100, memoryMiB: 81080, healthy: true}
  - {uuid: GPU-1-1, index: 1, model: H100, memoryMiB: 81080, healthy: true}
  - {uuid: GPU-1-2, index: 2, model: H100, memoryMiB: 81080, healthy: true}
  - {uuid: GPU-1-3, index: 3, model: H100, memoryMiB: 81080, healthy: true}
  - {uuid: GPU-1-4, index: 4, model: H100, memoryMiB: 81080, healthy: true}
  - {uuid: GPU-1-5, index: 5, model: H100, memoryMiB: 81080, healthy: true}
  - {uuid: GPU-1-6, index: 6, model: H100, memoryMiB: 81080, healthy: true}
  - {uuid: GPU-1-7, index: 7, model: H100, memoryMiB: 81080, healthy: true}
---
apiVersion: v1
kind: Node
metadata: {name: h100-2}
---
apiVersion: gpuctl.io/v1alpha1
kind: GpuNode
metadata: {name: h100-2}
status:
  devices:
  - {uuid: GPU-2-0, index: 0, model: H100, memoryMiB: 81080, healthy: true}
  - {uuid: GPU-2-1, index: 1, model: H100, memoryMiB: 81080, healthy: true}
  - {uuid: GPU-2-2, index: 2, model: H100, memoryMiB: 81080, healthy: true}
  - {uuid: GPU-2-3, index: 3, model: H100, memoryMiB: 81080, healthy: true}
  - {uuid: GPU-2-4, index: 4, model: H100, memoryMiB: 81080, healthy: true}
  - {uuid: GPU-2-5, index: 5, model: H100, memoryMiB: 81080, healthy: true}
  - {uuid: GPU-2-6, index: 6, model: H100, memoryMiB: 81080, healthy: true}
  - {uuid: GPU-2-7, index: 7, model: H100, memoryMiB: 81080, healthy: true}
