# Three busy teams and no guarantees. Science gets three cards for each of search's, and within
# science, vision gets two for each of language's.
apiVersion: gpuctl.io/v1alpha1
kind: GpuQueue
metadata: {name: science}
spec: {weight: 3}
---
apiVersion: gpuctl.io/v1alpha1
kind: GpuQueue
metadata: {name: vision}
spec: {parent: science, weight: 2, namespaces: [vision]}
---
apiVersion: gpuctl.io/v1alpha1
kind: GpuQueue
metadata: {name: language}
spec: {parent: science, namespaces: [language]}
---
apiVersion: gpuctl.io/v1alpha1
kind: GpuQueue
metadata: {name: search}
spec: {namespaces: [search]}
---
apiVersion: batch/v1
kind: Job
metadata: {name: sweep, namespace: search}
spec:
  parallelism: 20
  completions: 20
  template:
    spec:
      restartPolicy: Never
      containers:
      - name: main
        image: example.com/sweep
        resources: {limits: {gpuctl.io/gpu: 1}}
---
apiVersion: batch/v1
kind: Job
metadata: {name: sweep, namespace: language}
spec:
  parallelism: 20
  completions: 20
  template:
    spec:
      restartPolicy: Never
      containers:
      - name: main
        image: example.com/sweep
        resources: {limits: {gpuctl.io/gpu: 1}}
---
apiVersion: batch/v1
kind: Job
metadata: {name: sweep, namespace: vision}
spec:
  parallelism: 20
  completions: 20
  template:
    spec:
      restartPolicy: Never
      containers:
      - name: main
        image: example.com/sweep
        resources: {limits: {gpuctl.io/gpu: 1}}
