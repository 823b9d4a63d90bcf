# A GpuQueue, and what `serve` notes on members, nodes and the Lease of a repack.
apiVersion: gpuctl.io/v1alpha1
kind: GpuQueue
metadata: {name: research, uid: q}
spec:
  namespaces: [research, research-dev]
  minRuntimeSeconds: 300
  quotas:
  - {model: H100, guaranteed: 16, limit: 32}
  - {guaranteed: 0.5}
---
apiVersion: v1
kind: Pod
metadata: {name: member, uid: u, annotations: {gpuctl.io/group-state: "started:u"}}
---
apiVersion: v1
kind: Node
metadata:
  name: kept
  annotations:
    cluster-autoscaler.kubernetes.io/scale-down-disabled: "true"
    gpuctl.io/marks: cluster-autoscaler.kubernetes.io/scale-down-disabled,microsoft.com/directx
---
apiVersion: coordination.k8s.io/v1
kind: Lease
metadata:
  name: gpuctl-repack
  annotations:
    gpuctl.io/order: '{"run":"r","node":"a","moves":[{"uid":"u","node":"b","cards":["GPU-b"]}],"timeoutSeconds":300.0}'
    gpuctl.io/progress: '{"run":"r","node":"a","moved":1,"doing":"","problem":"","done":true}'
    gpuctl.io/evictions: "[1767323045]"
