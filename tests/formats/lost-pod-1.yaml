apiVersion: v1
kind: ConfigMap
metadata:
  name: lost-pod-0b6f3c1e
  namespace: gpuctl-system
  labels:
    gpuctl.io/lost-pod: 0b6f3c1e
immutable: true
data:
  pod.json: >-
    {"apiVersion":"v1","kind":"Pod","metadata":{"name":"notebook","namespace":"ml",
    "annotations":{"gpuctl.io/recreated-from":"0b6f3c1e"}},"spec":{"containers":[{"name":"main"}]}}
