# Pods for the playground, whose only image is its own busybox. Each prints what it was given.
---
apiVersion: v1
kind: Pod
metadata:
  name: notebook
spec:
  terminationGracePeriodSeconds: 1
  containers:
  - name: main
    image: localhost/busybox:testbed
    command: [sh, -c, 'echo "$NVIDIA_VISIBLE_DEVICES, $GPUCTL_MEMORY_MIB MiB"; exec sleep 86400']
    resources:
      limits:
        gpuctl.io/memory: 4Gi
---
apiVersion: v1
kind: Pod
metadata:
  name: inference
spec:
  terminationGracePeriodSeconds: 1
  containers:
  - name: main
    image: localhost/busybox:testbed
    command: [sh, -c, 'echo "$NVIDIA_VISIBLE_DEVICES, $GPUCTL_MEMORY_MIB MiB"; exec sleep 86400']
    resources:
      limits:
        gpuctl.io/compute: 30
---
apiVersion: v1
kind: Pod
metadata:
  name: training
spec:
  terminationGracePeriodSeconds: 1
  containers:
  - name: main
    image: localhost/busybox:testbed
    command: [sh, -c, 'echo "$NVIDIA_VISIBLE_DEVICES, $GPUCTL_MEMORY_MIB MiB"; exec sleep 86400']
    resources:
      limits:
        gpuctl.io/gpu: 2
