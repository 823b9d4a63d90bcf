apiVersion: v1
kind: Pod
metadata:
  name: train-0
  namespace: ml
  uid: 0b6f3c1e
  annotations:
    gpuctl.io/reclaim-by: "2026-01-02T03:04:05Z"
    gpuctl.io/untracked: 0b6f3c1e
spec:
  nodeName: a
  containers: [{name: main}]
---
apiVersion: coordination.k8s.io/v1
kind: Lease
metadata:
  name: gpuctl-repack
  namespace: gpuctl-system
  annotations:
    gpuctl.io/failed-owners: '[["ml","web"]]'
