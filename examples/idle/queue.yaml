apiVersion: gpuctl.io/v1alpha1
kind: GpuQueue
metadata: {name: default}
spec:
  namespaces: [default]
  idle: {afterSeconds: 1800, action: Reclaim}
