# Each value has a flag of `gpuctl manifests`, and gives the same objects. See docs/installing.rst.

image:
  repository: gpuctl
  # Empty for the chart's appVersion. To pin a digest, write TAG@sha256:...
  tag: ""
# kube-scheduler's image, if it is mirrored. You must then keep its version in step with the cluster.
schedulerImage: ""
# Such as [{name: registry}].
imagePullSecrets: []

# Selects kube-scheduler's image. Empty for the cluster's, or for `helm template`, its --kube-version.
kubernetesVersion: ""
# Before 1.33 the agent needs the right nodes/proxy. Empty for kubernetesVersion or, if that is
# empty too, for what the nodes say.
oldestKubelet: ""

# Include the Namespace, labelled for privileged pods. This is for `helm template`, since
# `helm install` needs the namespace before it creates anything.
createNamespace: false

# For the agent and GPU pods, if NVIDIA's runtime is not the default.
runtimeClass: ""
# Serve the tls.crt, tls.key and ca.crt of this Secret. Empty for a certificate that gpuctl renews.
suppliedTls: ""
# Hide the cards from containers that ask for none.
hideGpus: true
# Run the scheduler on its node's network, for an API server that reaches nodes but not pods.
hostNetwork: false

# These four are for the scheduler and the controller. The agent tolerates every taint.
replicas: 2
tolerations: []
nodeSelector: {}
# As in a pod's spec. A podAntiAffinity replaces the one that keeps the replicas apart.
affinity: {}
# For all of gpuctl's pods.
podAnnotations: {}
# Labels that an agent's node must have, beside gpuctl.io/enabled=true.
agentNodeSelector: {}

# By container. There is no limit: the need grows with the cluster, and a kill is an outage.
resources:
  serve:
    requests: {cpu: 200m, memory: 256Mi, ephemeral-storage: 256Mi}
  kube-scheduler:
    requests: {cpu: 100m, memory: 128Mi}
  controller:
    requests: {cpu: 50m, memory: 128Mi, ephemeral-storage: 256Mi}
  agent:
    requests: {cpu: 50m, memory: 192Mi, ephemeral-storage: 256Mi}

# For the Prometheus Operator.
podMonitor:
  enabled: false
  # For your Prometheus to select it by.
  labels: {}
# The alerts of examples/alerts.yaml.
prometheusRule:
  enabled: false
  labels: {}

# The programs' settings, as `gpuctl dump-config` prints them. The ports are among them:
# webhookListen, usageListen (empty for no APIService), metricsListen and listen.
settings: {}
# Placement policies that your image adds, so that settings.policy may name them.
pluginPolicies: []
