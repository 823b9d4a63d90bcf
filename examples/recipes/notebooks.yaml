# Each user has half a card at most, and a notebook that has been idle for an hour gives way.
apiVersion: v1
kind: Namespace
metadata: {name: hub}
---
apiVersion: gpuctl.io/v1alpha1
kind: GpuQueue
metadata: {name: notebooks}
spec:
  namespaces: [hub]
  quotas: [{guaranteed: 1}]
  users: {label: hub.jupyter.org/username, limit: 0.5}
  idle: {afterSeconds: 3600, action: Reclaim}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: notebook, namespace: hub}
spec:
  replicas: 3    # the third waits, since all are one user's
  serviceName: notebook
  podManagementPolicy: Parallel
  selector: {matchLabels: {app: notebook}}
  template:
    metadata: {labels: {app: notebook, hub.jupyter.org/username: user-1}}
    spec:
      containers:
      - name: main
        image: jupyter/base-notebook
        resources: {limits: {gpuctl.io/memory: 3Gi}}
