# An elastic job on borrowed cards. It goes on with two of its four workers, each of which has two
# minutes to write a checkpoint when it is evicted.
apiVersion: v1
kind: Namespace
metadata: {name: training}
---
apiVersion: gpuctl.io/v1alpha1
kind: GpuQueue
metadata: {name: training}
spec:
  namespaces: [training]
  minRuntimeSeconds: 600
  quotas: [{guaranteed: 2}]
---
apiVersion: batch/v1
kind: Job
metadata: {name: finetune, namespace: training}
spec:
  parallelism: 4
  completions: 4
  template:
    metadata:
      labels: {gpuctl.io/group: finetune}
      annotations: {gpuctl.io/group-min: "2"}
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 120
      containers:
      - name: main
        image: pytorch/pytorch
        command: [python, train.py]
        resources: {limits: {gpuctl.io/gpu: 1}}
