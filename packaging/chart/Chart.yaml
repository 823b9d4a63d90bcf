apiVersion: v2
name: gpuctl
description: Share NVIDIA GPUs on Kubernetes
type: application
version: 0.2.0
appVersion: 0.2.0
keywords: [gpu, nvidia, scheduler]
