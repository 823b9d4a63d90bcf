# Kueue's quotas over gpuctl's resources, for 4 cards of 16Gi. See docs/kueue.rst.
apiVersion: kueue.x-k8s.io/v1beta2
kind: ResourceFlavor
metadata: {name: gpus}
---
apiVersion: kueue.x-k8s.io/v1beta2
kind: ClusterQueue
metadata: {name: gpus}
spec:
  namespaceSelector: {}
  resourceGroups:
  - coveredResources: [gpuctl.io/memory, gpuctl.io/compute, gpuctl.io/gpu, cpu, memory]
    flavors:
    - name: gpus
      resources:
      - {name: gpuctl.io/memory, nominalQuota: 64Gi}
      - {name: gpuctl.io/compute, nominalQuota: 400}
      - {name: gpuctl.io/gpu, nominalQuota: 1000}  # it counts tenants, and must not bind
      - {name: cpu, nominalQuota: 128}
      - {name: memory, nominalQuota: 1Ti}
---
apiVersion: kueue.x-k8s.io/v1beta2
kind: LocalQueue
metadata: {name: gpus, namespace: default}
spec: {clusterQueue: gpus}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: queued-jobs-write-both-amounts}
spec:
  matchConstraints:
    resourceRules:
    - {apiGroups: [batch], apiVersions: [v1], operations: [CREATE], resources: [jobs]}
    objectSelector:
      matchExpressions: [{key: kueue.x-k8s.io/queue-name, operator: Exists}]
  validations:
  - expression: >-
      object.spec.template.spec.containers.map(c, c.?resources.?limits.orValue({})).all(limits,
      !limits.exists(name, name.startsWith('gpuctl.io/')) ||
      ('gpuctl.io/memory' in limits && 'gpuctl.io/compute' in limits))
    message: Kueue charges only what is written; write gpuctl.io/memory and gpuctl.io/compute
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: queued-jobs-write-both-amounts}
spec: {policyName: queued-jobs-write-both-amounts, validationActions: [Deny]}
