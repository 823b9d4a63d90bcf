# A service within its guarantee. It stops an old replica before it starts a new one, so a rollout
# finishes on a full cluster too.
apiVersion: v1
kind: Namespace
metadata: {name: serving}
---
apiVersion: gpuctl.io/v1alpha1
kind: GpuQueue
metadata: {name: serving}
spec:
  namespaces: [serving]
  quotas: [{guaranteed: 3, limit: 3}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: chat, namespace: serving}
spec:
  replicas: 3
  strategy: {rollingUpdate: {maxSurge: 0, maxUnavailable: 1}}
  selector: {matchLabels: {app: chat}}
  template:
    metadata: {labels: {app: chat}}
    spec:
      containers:
      - name: main
        image: vllm/vllm-openai
        args: [Qwen/Qwen2.5-1.5B-Instruct]
        resources: {limits: {gpuctl.io/gpu: 1}}
