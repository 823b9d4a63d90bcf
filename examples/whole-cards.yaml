# A cluster on NVIDIA's device plugin, where every pod has a card to itself.
apiVersion: v1
kind: Node
metadata:
  name: gpu-1
  labels: {node.kubernetes.io/instance-type: g5.12xlarge}
status:
  allocatable: {cpu: '47', memory: 180Gi, pods: '110', nvidia.com/gpu: '4'}
---
apiVersion: v1
kind: Node
metadata:
  name: gpu-2
  labels: {node.kubernetes.io/instance-type: g5.12xlarge}
status:
  allocatable: {cpu: '47', memory: 180Gi, pods: '110', nvidia.com/gpu: '4'}
---
apiVersion: v1
kind: Pod
metadata: {name: embed-0, namespace: ml}
spec:
  nodeName: gpu-1
  containers:
  - name: main
    resources:
      limits: {cpu: '4', nvidia.com/gpu: '1'}
---
apiVersion: v1
kind: Pod
metadata: {name: embed-1, namespace: ml}
spec:
  nodeName: gpu-2
  containers:
  - name: main
    resources:
      limits: {cpu: '4', nvidia.com/gpu: '1'}
---
apiVersion: v1
kind: Pod
metadata: {name: rerank-0, namespace: ml}
spec:
  nodeName: gpu-1
  containers:
  - name: main
    resources:
      limits: {cpu: '4', nvidia.com/gpu: '1'}
---
apiVersion: v1
kind: Pod
metadata: {name: asr-0, namespace: ml}
spec:
  nodeName: gpu-2
  containers:
  - name: main
    resources:
      limits: {cpu: '4', nvidia.com/gpu: '1'}
---
apiVersion: v1
kind: Pod
metadata: {name: ocr-0, namespace: ml}
spec:
  nodeName: gpu-1
  containers:
  - name: main
    resources:
      limits: {cpu: '4', nvidia.com/gpu: '1'}
---
apiVersion: v1
kind: Pod
metadata: {name: chat-0, namespace: ml}
spec:
  nodeName: gpu-2
  containers:
  - name: main
    resources:
      limits: {cpu: '4', nvidia.com/gpu: '1'}
