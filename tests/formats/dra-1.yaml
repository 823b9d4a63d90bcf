apiVersion: v1
kind: Node
metadata:
  name: n
  labels: {gpuctl.io/hand-off: dra}
---
apiVersion: gpuctl.io/v1alpha1
kind: GpuNode
metadata: {name: n}
status:
  conditions:
  - {type: Ready, status: 'True'}
  handOff: dra
  devices:
  - {uuid: GPU-a, index: 0, model: Tesla T4, memoryMiB: 14972, healthy: true}
---
apiVersion: v1
kind: Pod
metadata:
  name: p
  namespace: ml
  uid: u
  annotations: {gpuctl.io/allocation: '{"version": 1, "podUID": "u", "node": "n",
      "containers": {"main": [{"uuid": "GPU-a", "memoryMiB": 4096, "compute": 0}]}}'}
spec:
  nodeName: n
  resourceClaims:
  - {name: gpuctl, resourceClaimName: gpuctl-3f9c0a61d27be4580c11}
  containers:
  - name: main
    resources:
      limits: {gpuctl.io/gpu: '1', gpuctl.io/memory: 4Gi}
      claims:
      - {name: gpuctl, request: main}
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaim
metadata:
  name: gpuctl-3f9c0a61d27be4580c11
  namespace: ml
  finalizers: [resource.kubernetes.io/delete-protection]
  ownerReferences:
  - {apiVersion: v1, kind: Pod, name: p, uid: u, controller: true}
spec:
  devices:
    requests:
    - name: main
      exactly: {allocationMode: ExactCount, count: 1, deviceClassName: gpuctl.io}
status:
  reservedFor:
  - {resource: pods, name: p, uid: u}
  allocation:
    devices:
      results:
      - {request: main, driver: gpuctl.io, pool: n, device: gpu-a}
    nodeSelector:
      nodeSelectorTerms:
      - matchFields:
        - {key: metadata.name, operator: In, values: [n]}
---
apiVersion: gpuctl.io/v1alpha1
kind: GpuPod
metadata: {namespace: ml, name: p}
spec: {podUID: u, nodeName: n}
status:
  state: Holding
  retry: true
  containers:
  - name: main
    devices:
    - {uuid: GPU-a, memoryMiB: 4096, compute: 0, enforcement: library}
---
apiVersion: v1
kind: Pod
metadata: {name: no-claim, namespace: ml, uid: v}
spec:
  schedulerName: gpuctl
  containers:
  - name: main
    resources:
      limits: {gpuctl.io/gpu: '1', gpuctl.io/memory: 4Gi}
