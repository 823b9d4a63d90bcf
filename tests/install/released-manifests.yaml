# What release 0.1.0 (commit d9b9e10) printed, for testing an upgrade from it. Never regenerate it.
# gpuctl manifests --image localhost/gpuctl:release --scheduler-image localhost/kube-scheduler:testbed --emulate 4xt4 --replicas 1 --kubernetes-version 1.34
apiVersion: v1
kind: Namespace
metadata:
  name: gpuctl-system
  labels:
    app.kubernetes.io/name: gpuctl
    app.kubernetes.io/component: namespace
    pod-security.kubernetes.io/enforce: privileged
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: gpunodes.gpuctl.io
spec:
  group: gpuctl.io
  scope: Cluster
  names:
    kind: GpuNode
    plural: gpunodes
    singular: gpunode
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - name: Ready
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].status
    - name: Model
      type: string
      jsonPath: .status.devices[0].model
    - name: MiB
      type: integer
      jsonPath: .status.devices[0].memoryMiB
    - name: Delivery
      type: string
      jsonPath: .status.delivery
    - name: Hand-off
      type: string
      jsonPath: .status.handOff
    - name: Fault
      type: string
      jsonPath: .status.devices[?(@.healthy==false)].fault
    - name: Reason
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].reason
      priority: 1
    - name: Cordoned
      type: string
      jsonPath: .spec.disabledDevices
      priority: 1
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    schema:
      openAPIV3Schema:
        type: object
        description: The cards of the Node that has the same name.
        properties:
          spec:
            type: object
            description: What the operator decides.
            properties:
              disabledDevices:
                type: array
                description: UUIDs of cards that are out of service.
                items:
                  type: string
            x-kubernetes-preserve-unknown-fields: true
          status:
            type: object
            description: What the agent and the controller observe.
            properties:
              conditions:
                type: array
                description: The controller alone writes Ready.
                items:
                  type: object
                  description: One condition.
                  properties:
                    type:
                      type: string
                      description: Such as Ready.
                    status:
                      type: string
                      description: True, False or Unknown.
                    reason:
                      type: string
                      description: The cause, in one word.
                    message:
                      type: string
                      description: The cause, in prose.
                  required:
                  - type
                  - status
                  x-kubernetes-preserve-unknown-fields: true
              devices:
                type: array
                description: The cards.
                items:
                  type: object
                  description: One physical card.
                  properties:
                    uuid:
                      type: string
                      description: The driver's name for the card.
                    index:
                      type: integer
                      description: Its number in nvidia-smi.
                      minimum: 0
                    model:
                      type: string
                      description: Its product name.
                    memoryMiB:
                      type: integer
                      description: Usable memory, after the driver's reserve.
                      minimum: 0
                    reservedMiB:
                      type: integer
                      description: The driver's reserve.
                      minimum: 0
                    foreignMemoryMiB:
                      type: integer
                      description: Memory held by processes that gpuctl did not place.
                      minimum: 0
                    idleMemoryMiB:
                      type: integer
                      description: Memory that no compute process holds, such as a desktop's.
                      minimum: 0
                    wholeOnly:
                      type: boolean
                      description: Its compute mode admits one process, so it is not shared.
                    healthy:
                      type: boolean
                      description: Whether it may take new pods.
                    fault:
                      type: string
                      description: Why it is not healthy.
                    numaNode:
                      type: integer
                      description: The NUMA node that it is attached to.
                    slots:
                      type: integer
                      description: The most tenants that it may have.
                      minimum: 0
                    enforcement:
                      type: string
                      description: How memory limits are really enforced on it.
                    mig:
                      type: object
                      description: Present on a card in MIG mode, which serves slices only.
                      properties:
                        profiles:
                          type: array
                          description: What it can be cut into.
                          items:
                            type: object
                            description: A MIG profile that the card offers.
                            properties:
                              name:
                                type: string
                                description: Such as 1g.10gb.
                              memoryMiB:
                                type: integer
                                description: Memory of one slice.
                                minimum: 0
                              computeSlices:
                                type: integer
                                description: Compute slices that it takes.
                                minimum: 0
                              size:
                                type: integer
                                description: Memory slices that it takes.
                                minimum: 0
                              starts:
                                type: array
                                description: Where it may start.
                                items:
                                  type: integer
                              max:
                                type: integer
                                description: The most that one card can hold.
                                minimum: 0
                            x-kubernetes-preserve-unknown-fields: true
                        occupied:
                          type: array
                          description: Slices that no record accounts for.
                          items:
                            type: object
                            description: A MIG slice.
                            properties:
                              profile:
                                type: string
                                description: Its profile, such as 1g.10gb.
                              start:
                                type: integer
                                description: Its first memory slice.
                                minimum: 0
                              size:
                                type: integer
                                description: How many memory slices it takes.
                                minimum: 0
                            x-kubernetes-preserve-unknown-fields: true
                      x-kubernetes-preserve-unknown-fields: true
                  required:
                  - uuid
                  - index
                  - model
                  - memoryMiB
                  - healthy
                  x-kubernetes-preserve-unknown-fields: true
              delivery:
                type: string
                description: 'How containers get their devices: cdi, variable, volume-mounts, driver-folder,
                  or none, with which no card is offered.'
              deliveryMessage:
                type: string
                description: Why that route, and what to mend.
              handOff:
                type: string
                description: 'How the kubelet reaches the agent: device-plugin or dra.'
              switchingTo:
                type: string
                description: The hand-off for which the cards are withheld.
              handOffRefusal:
                type: string
                description: Why it does not take the one that is asked for.
              ownSlices:
                type: integer
                description: MIG slices that gpuctl has made and not yet destroyed.
                minimum: 0
              links:
                type: array
                description: By position in devices, in the words of `nvidia-smi topo -m`.
                items:
                  type: array
                  items:
                    type: string
            x-kubernetes-preserve-unknown-fields: true
        x-kubernetes-preserve-unknown-fields: true
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: gpupods.gpuctl.io
spec:
  group: gpuctl.io
  scope: Namespaced
  names:
    kind: GpuPod
    plural: gpupods
    singular: gpupod
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - name: Node
      type: string
      jsonPath: .spec.nodeName
    - name: State
      type: string
      jsonPath: .status.state
    - name: Booked MiB
      type: integer
      jsonPath: .status.containers[-1:].devices[0].memoryMiB
    - name: Used MiB
      type: integer
      jsonPath: .status.containers[-1:].devices[0].usedMemoryMiB
    - name: Compute
      type: integer
      jsonPath: .status.containers[-1:].devices[0].compute
    - name: Enforcement
      type: string
      jsonPath: .status.containers[-1:].devices[0].enforcement
    - name: GPU
      type: string
      jsonPath: .status.containers[-1:].devices[0].uuid
      priority: 1
    - name: Message
      type: string
      jsonPath: .status.message
      priority: 1
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    schema:
      openAPIV3Schema:
        type: object
        description: What the containers of the Pod that has the same name really hold.
        properties:
          spec:
            type: object
            description: Which pod this is.
            properties:
              podUID:
                type: string
                description: The pod's UID.
              nodeName:
                type: string
                description: Its node.
            x-kubernetes-preserve-unknown-fields: true
          status:
            type: object
            description: What the agent observes.
            properties:
              state:
                type: string
                description: Waiting, Holding, Refused or Unserved.
              message:
                type: string
                description: Why it is Refused or Unserved, or still Waiting.
              retry:
                type: boolean
                description: Asks the controller to have the kubelet try the pod again.
              containers:
                type: array
                description: Init containers first.
                items:
                  type: object
                  description: A container that was handed cards.
                  properties:
                    name:
                      type: string
                      description: Its name.
                    containerID:
                      type: string
                      description: Its present run.
                    devices:
                      type: array
                      description: What it holds.
                      items:
                        type: object
                        description: A share of a card, or a slice.
                        properties:
                          uuid:
                            type: string
                            description: The card.
                          memoryMiB:
                            type: integer
                            description: Memory booked.
                            minimum: 0
                          compute:
                            type: integer
                            description: Percent of the card booked.
                            minimum: 0
                          mig:
                            type: object
                            description: A MIG slice.
                            properties:
                              profile:
                                type: string
                                description: Its profile, such as 1g.10gb.
                              start:
                                type: integer
                                description: Its first memory slice.
                                minimum: 0
                              size:
                                type: integer
                                description: How many memory slices it takes.
                                minimum: 0
                            x-kubernetes-preserve-unknown-fields: true
                          migUUID:
                            type: string
                            description: The driver's name for the slice.
                          enforcement:
                            type: string
                            description: 'What holds it to its memory: mig, cgroup, library or watchdog.'
                          usedMemoryMiB:
                            type: integer
                            description: Memory in use.
                            minimum: 0
                          utilization:
                            type: integer
                            description: Percent of the card's time in use.
                            minimum: 0
                        x-kubernetes-preserve-unknown-fields: true
                  x-kubernetes-preserve-unknown-fields: true
            x-kubernetes-preserve-unknown-fields: true
        x-kubernetes-preserve-unknown-fields: true
    selectableFields:
    - jsonPath: .spec.nodeName
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: gpuqueues.gpuctl.io
spec:
  group: gpuctl.io
  scope: Cluster
  names:
    kind: GpuQueue
    plural: gpuqueues
    singular: gpuqueue
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - name: Guaranteed
      type: number
      jsonPath: .status.guaranteed
    - name: Used
      type: number
      jsonPath: .status.used
    - name: Borrowed
      type: number
      jsonPath: .status.borrowed
    - name: Waiting
      type: number
      jsonPath: .status.waiting
    - name: Warning
      type: string
      jsonPath: .status.warning
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    schema:
      openAPIV3Schema:
        type: object
        description: A team's guarantee and limit.
        properties:
          spec:
            type: object
            description: What the team may use.
            properties:
              namespaces:
                type: array
                description: The team's. Each may be in one queue only.
                items:
                  type: string
                  maxLength: 63
                  pattern: ^[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?$
                minItems: 1
                maxItems: 1024
              minRuntimeSeconds:
                type: integer
                description: How long its pods run before they can be reclaimed.
                minimum: 0
                maximum: 31622400
              quotas:
                type: array
                description: One entry for each model.
                items:
                  type: object
                  description: A guarantee and a limit, in cards.
                  properties:
                    model:
                      type: string
                      description: 'Such as H100. Without it: all cards that no other entry covers.'
                      maxLength: 100
                      pattern: ^[^,]*[A-Za-z0-9][^,]*$
                    guaranteed:
                      type: number
                      description: What it can take back from borrowers. The default is 0.
                      minimum: 0
                      maximum: 1000000
                    limit:
                      type: number
                      description: The most that it may use. The default is whatever is idle.
                      minimum: 0
                      maximum: 1000000
                  x-kubernetes-validations:
                  - rule: '!has(self.limit) || !has(self.guaranteed) || self.limit >= self.guaranteed'
                    message: the limit is below the guarantee; raise the limit or lower `guaranteed`
                maxItems: 32
            required:
            - namespaces
            x-kubernetes-validations:
            - rule: '!has(self.quotas) || self.quotas.all(a, self.quotas.exists_one(b, (has(a.model) ?
                a.model : '''') == (has(b.model) ? b.model : '''')))'
              message: two entries of quotas have the same model, or both have none; keep one
          status:
            type: object
            description: What `gpuctl serve` observes.
            properties:
              guaranteed:
                type: number
                description: Cards that it is guaranteed.
              used:
                type: number
                description: Cards that its bound pods hold.
              borrowed:
                type: number
                description: Of those, the cards beyond its guarantee.
              waiting:
                type: number
                description: Cards that its waiting pods ask for.
              waitingPods:
                type: integer
                description: Its GPU pods that have no node.
                minimum: 0
              quotas:
                type: array
                description: The same figures by model.
                items:
                  type: object
                  description: One entry of spec.quotas.
                  properties:
                    model:
                      type: string
                      description: 'Such as H100. Without it: all cards that no other entry covers.'
                    limit:
                      type: number
                      description: Its limit.
                      minimum: 0
                      maximum: 1000000
                    guaranteed:
                      type: number
                      description: Cards that it is guaranteed.
                    used:
                      type: number
                      description: Cards that its bound pods hold.
                    borrowed:
                      type: number
                      description: Of those, the cards beyond its guarantee.
                    waiting:
                      type: number
                      description: Cards that its waiting pods ask for.
                  x-kubernetes-preserve-unknown-fields: true
              warning:
                type: string
                description: The message of a condition that is False.
              conditions:
                type: array
                description: 'Accepted: it is in force. Covered: its cards exist.'
                items:
                  type: object
                  description: One condition.
                  properties:
                    type:
                      type: string
                      description: Such as Ready.
                    status:
                      type: string
                      description: True, False or Unknown.
                    reason:
                      type: string
                      description: The cause, in one word.
                    message:
                      type: string
                      description: The cause, in prose.
                  required:
                  - type
                  - status
                  x-kubernetes-preserve-unknown-fields: true
            x-kubernetes-preserve-unknown-fields: true
        required:
        - spec
        x-kubernetes-preserve-unknown-fields: true
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: gpuctl-scheduler
  namespace: gpuctl-system
  labels:
    app.kubernetes.io/name: gpuctl
    app.kubernetes.io/component: scheduler
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpuctl-scheduler
  labels:
    app.kubernetes.io/name: gpuctl
    app.kubernetes.io/component: scheduler
rules:
- apiGroups:
  - ''
  resources:
  - events
  verbs:
  - create
- apiGroups:
  - ''
  resources:
  - nodes
  verbs:
  - get
  - list
  - watch
  - patch
- apiGroups:
  - ''
  resources:
  - nodes/status
  verbs:
  - patch
- apiGroups:
  - policy
  resources:
  - poddisruptionbudgets
  verbs:
  - get
  - list
  - watch
- apiGroups:
  - scheduling.x-k8s.io
  resources:
  - podgroups
  verbs:
  - get
  - list
  - watch
- apiGroups:
  - scheduling.volcano.sh
  resources:
  - podgroups
  verbs:
  - get
  - list
  - watch
- apiGroups:
  - scheduling.run.ai
  resources:
  - podgroups
  verbs:
  - get
  - list
  - watch
- apiGroups:
  - scheduling.k8s.io
  resources:
  - podgroups
  verbs:
  - get
  - list
  - watch
- apiGroups:
  - ''
  resources:
  - namespaces
  - persistentvolumes
  - persistentvolumeclaims
  verbs:
  - get
  - list
  - watch
- apiGroups:
  - storage.k8s.io
  resources:
  - storageclasses
  - csinodes
  - csidrivers
  - csistoragecapacities
  - volumeattachments
  verbs:
  - get
  - list
  - watch
- apiGroups:
  - ''
  resources:
  - resourcequotas
  verbs:
  - list
- apiGroups:
  - ''
  resources:
  - pods
  verbs:
  - get
  - list
  - watch
  - patch
- apiGroups:
  - ''
  resources:
  - pods/binding
  - pods/eviction
  verbs:
  - create
- apiGroups:
  - gpuctl.io
  resources:
  - gpunodes
  - gpuqueues
  verbs:
  - list
  - watch
- apiGroups:
  - gpuctl.io
  resources:
  - gpuqueues/status
  verbs:
  - patch
- apiGroups:
  - gpuctl.io
  resources:
  - gpupods
  verbs:
  - get
- apiGroups:
  - authorization.k8s.io
  resources:
  - subjectaccessreviews
  verbs:
  - create
- apiGroups:
  - admissionregistration.k8s.io
  resources:
  - mutatingwebhookconfigurations
  verbs:
  - get
  - list
  - watch
  - patch
  resourceNames:
  - gpuctl
- apiGroups:
  - apiregistration.k8s.io
  resources:
  - apiservices
  verbs:
  - get
  - list
  - watch
  - patch
  resourceNames:
  - v1alpha1.usage.gpuctl.io
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: gpuctl-scheduler
  labels:
    app.kubernetes.io/name: gpuctl
    app.kubernetes.io/component: scheduler
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: gpuctl-scheduler
subjects:
- kind: ServiceAccount
  name: gpuctl-scheduler
  namespace: gpuctl-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: gpuctl-scheduler
  namespace: gpuctl-system
  labels:
    app.kubernetes.io/name: gpuctl
    app.kubernetes.io/component: scheduler
rules:
- apiGroups:
  - coordination.k8s.io
  resources:
  - leases
  verbs:
  - create
  - get
  - update
- apiGroups:
  - coordination.k8s.io
  resources:
  - leases
  verbs:
  - list
  - watch
  - patch
  resourceNames:
  - gpuctl-repack
- apiGroups:
  - ''
  resources:
  - pods
  verbs:
  - delete
- apiGroups:
  - ''
  resources:
  - secrets
  verbs:
  - create
- apiGroups:
  - ''
  resources:
  - secrets
  verbs:
  - get
  - list
  - watch
  - update
  resourceNames:
  - gpuctl-tls
- apiGroups:
  - security.openshift.io
  resources:
  - securitycontextconstraints
  verbs:
  - use
  resourceNames:
  - nonroot-v2
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: gpuctl-scheduler
  namespace: gpuctl-system
  labels:
    app.kubernetes.io/name: gpuctl
    app.kubernetes.io/component: scheduler
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: gpuctl-scheduler
subjects:
- kind: ServiceAccount
  name: gpuctl-scheduler
  namespace: gpuctl-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: gpuctl-kube-scheduler
  labels:
    app.kubernetes.io/name: gpuctl
    app.kubernetes.io/component: scheduler
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: system:kube-scheduler
subjects:
- kind: ServiceAccount
  name: gpuctl-scheduler
  namespace: gpuctl-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: gpuctl-volume-scheduler
  labels:
    app.kubernetes.io/name: gpuctl
    app.kubernetes.io/component: scheduler
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: system:volume-scheduler
subjects:
- kind: ServiceAccount
  name: gpuctl-scheduler
  namespace: gpuctl-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: gpuctl-authentication-reader
  namespace: kube-system
  labels:
    app.kubernetes.io/name: gpuctl
    app.kubernetes.io/component: scheduler
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: extension-apiserver-authentication-reader
subjects:
- kind: ServiceAccount
  name: gpuctl-scheduler
  namespace: gpuctl-system
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: gpuctl-controller
  namespace: gpuctl-system
  labels:
    app.kubernetes.io/name: gpuctl
    app.kubernetes.io/component: controller
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpuctl-controller
  labels:
    app.kubernetes.io/name: gpuctl
    app.kubernetes.io/component: controller
rules:
- apiGroups:
  - ''
  resources:
  - events
  verbs:
  - create
- apiGroups:
  - ''
  resources:
  - nodes
  verbs:
  - get
  - list
  - watch
- apiGroups:
  - ''
  resources:
  - pods
  verbs:
  - get
  - patch
  - delete
- apiGroups:
  - gpuctl.io
  resources:
  - gpunodes
  - gpupods
  verbs:
  - list
  - watch
  - delete
- apiGroups:
  - gpuctl.io
  resources:
  - gpunodes/status
  verbs:
  - patch
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: gpuctl-controller
  labels:
    app.kubernetes.io/name: gpuctl
    app.kubernetes.io/component: controller
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: gpuctl-controller
subjects:
- kind: ServiceAccount
  name: gpuctl-controller
  namespace: gpuctl-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: gpuctl-controller
  namespace: gpuctl-system
  labels:
    app.kubernetes.io/name: gpuctl
    app.kubernetes.io/component: controller
rules:
- apiGroups:
  - coordination.k8s.io
  resources:
  - leases
  verbs:
  - list
  - watch
  - create
  - delete
- apiGroups:
  - coordination.k8s.io
  resources:
  - leases
  verbs:
  - get
  - update
  resourceNames:
  - gpuctl-controller
- apiGroups:
  - security.openshift.io
  resources:
  - securitycontextconstraints
  verbs:
  - use
  resourceNames:
  - nonroot-v2
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: gpuctl-controller
  namespace: gpuctl-system
  labels:
    app.kubernetes.io/name: gpuctl
    app.kubernetes.io/component: controller
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: gpuctl-controller
subjects:
- kind: ServiceAccount
  name: gpuctl-controller
  namespace: gpuctl-system
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: gpuctl-agent
  namespace: gpuctl-system
  labels:
    app.kubernetes.io/name: gpuctl
    app.kubernetes.io/component: agent
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpuctl-agent
  labels:
    app.kubernetes.io/name: gpuctl
    app.kubernetes.io/component: agent
rules:
- apiGroups:
  - ''
  resources:
  - events
  verbs:
  - create
- apiGroups:
  - ''
  resources:
  - nodes
  verbs:
  - list
  - watch
- apiGroups:
  - ''
  resources:
  - nodes/status
  verbs:
  - patch
- apiGroups:
  - ''
  resources:
  - nodes/pods
  - namespaces
  verbs:
  - get
- apiGroups:
  - ''
  resources:
  - pods
  verbs:
  - get
  - list
  - watch
- apiGroups:
  - ''
  resources:
  - pods/eviction
  verbs:
  - create
- apiGroups:
  - gpuctl.io
  resources:
  - gpunodes
  verbs:
  - list
  - watch
  - create
- apiGroups:
  - gpuctl.io
  resources:
  - gpupods
  verbs:
  - get
  - list
  - watch
  - create
  - delete
- apiGroups:
  - gpuctl.io
  resources:
  - gpunodes/status
  - gpupods/status
  verbs:
  - patch
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: gpuctl-agent
  labels:
    app.kubernetes.io/name: gpuctl
    app.kubernetes.io/component: agent
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: gpuctl-agent
subjects:
- kind: ServiceAccount
  name: gpuctl-agent
  namespace: gpuctl-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: gpuctl-agent
  namespace: gpuctl-system
  labels:
    app.kubernetes.io/name: gpuctl
    app.kubernetes.io/component: agent
rules:
- apiGroups:
  - coordination.k8s.io
  resources:
  - leases
  verbs:
  - create
  - patch
- apiGroups:
  - security.openshift.io
  resources:
  - securitycontextconstraints
  verbs:
  - use
  resourceNames:
  - privileged
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: gpuctl-agent
  namespace: gpuctl-system
  labels:
    app.kubernetes.io/name: gpuctl
    app.kubernetes.io/component: agent
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: gpuctl-agent
subjects:
- kind: ServiceAccount
  name: gpuctl-agent
  namespace: gpuctl-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpuctl-viewer
  labels:
    app.kubernetes.io/name: gpuctl
    app.kubernetes.io/component: viewer
rules:
- apiGroups:
  - ''
  resources:
  - nodes
  - pods
  - events
  verbs:
  - get
  - list
- apiGroups:
  - policy
  resources:
  - poddisruptionbudgets
  verbs:
  - get
  - list
- apiGroups:
  - scheduling.x-k8s.io
  resources:
  - podgroups
  verbs:
  - get
  - list
- apiGroups:
  - scheduling.volcano.sh
  resources:
  - podgroups
  verbs:
  - get
  - list
- apiGroups:
  - scheduling.run.ai
  resources:
  - podgroups
  verbs:
  - get
  - list
- apiGroups:
  - scheduling.k8s.io
  resources:
  - podgroups
  - priorityclasses
  verbs:
  - get
  - list
- apiGroups:
  - ''
  resources:
  - namespaces
  - persistentvolumes
  - persistentvolumeclaims
  - resourcequotas
  - limitranges
  verbs:
  - get
  - list
- apiGroups:
  - storage.k8s.io
  resources:
  - storageclasses
  - csinodes
  - csidrivers
  - csistoragecapacities
  - volumeattachments
  verbs:
  - get
  - list
- apiGroups:
  - node.k8s.io
  resources:
  - runtimeclasses
  verbs:
  - get
  - list
- apiGroups:
  - coordination.k8s.io
  resources:
  - leases
  verbs:
  - get
  resourceNames:
  - gpuctl-scheduler
- apiGroups:
  - gpuctl.io
  resources:
  - gpunodes
  - gpupods
  - gpuqueues
  verbs:
  - get
  - list
  - watch
- apiGroups:
  - usage.gpuctl.io
  resources:
  - gpus
  verbs:
  - get
  - list
  - watch
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpuctl-tenant
  labels:
    app.kubernetes.io/name: gpuctl
    app.kubernetes.io/component: viewer
    rbac.authorization.k8s.io/aggregate-to-view: 'true'
    rbac.authorization.k8s.io/aggregate-to-edit: 'true'
    rbac.authorization.k8s.io/aggregate-to-admin: 'true'
rules:
- apiGroups:
  - gpuctl.io
  resources:
  - gpupods
  verbs:
  - get
  - list
  - watch
---
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: gpuctl-critical
  labels:
    app.kubernetes.io/name: gpuctl
    app.kubernetes.io/component: priority
value: 1000000000
description: gpuctl's own pods. GPU pods cannot start without them.
---
apiVersion: v1
kind: ResourceQuota
metadata:
  name: gpuctl-agent
  namespace: gpuctl-system
  labels:
    app.kubernetes.io/name: gpuctl
    app.kubernetes.io/component: agent
spec:
  hard:
    pods: 1M
  scopeSelector:
    matchExpressions:
    - scopeName: PriorityClass
      operator: In
      values:
      - system-node-critical
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: gpuctl-scheduler
  namespace: gpuctl-system
  labels:
    app.kubernetes.io/name: gpuctl
    app.kubernetes.io/component: scheduler
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: gpuctl
      app.kubernetes.io/component: scheduler
  unhealthyPodEvictionPolicy: AlwaysAllow
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: gpuctl-controller
  namespace: gpuctl-system
  labels:
    app.kubernetes.io/name: gpuctl
    app.kubernetes.io/component: controller
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: gpuctl
      app.kubernetes.io/component: controller
  unhealthyPodEvictionPolicy: AlwaysAllow
---
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: FlowSchema
metadata:
  name: gpuctl-leader-election
  labels:
    app.kubernetes.io/name: gpuctl
    app.kubernetes.io/component: priority
spec:
  priorityLevelConfiguration:
    name: leader-election
  matchingPrecedence: 1000
  distinguisherMethod:
    type: ByUser
  rules:
  - subjects:
    - kind: ServiceAccount
      serviceAccount:
        namespace: gpuctl-system
        name: gpuctl-scheduler
    - kind: ServiceAccount
      serviceAccount:
        namespace: gpuctl-system
        name: gpuctl-controller
    resourceRules:
    - apiGroups:
      - coordination.k8s.io
      resources:
      - leases
      verbs:
      - get
      - create
      - update
      - patch
      namespaces:
      - gpuctl-system
---
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: FlowSchema
metadata:
  name: gpuctl-heartbeats
  labels:
    app.kubernetes.io/name: gpuctl
    app.kubernetes.io/component: priority
spec:
  priorityLevelConfiguration:
    name: node-high
  matchingPrecedence: 1000
  distinguisherMethod:
    type: ByUser
  rules:
  - subjects:
    - kind: ServiceAccount
      serviceAccount:
        namespace: gpuctl-system
        name: gpuctl-agent
    resourceRules:
    - apiGroups:
      - coordination.k8s.io
      resources:
      - leases
      verbs:
      - get
      - create
      - update
      - patch
      namespaces:
      - gpuctl-system
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: gpuctl
  namespace: gpuctl-system
  labels:
    app.kubernetes.io/name: gpuctl
    app.kubernetes.io/component: settings
data:
  gpuctl.yaml: 'emulate: 4xt4

    '
  scheduler.yaml: "apiVersion: kubescheduler.config.k8s.io/v1\nclientConnection:\n  burst: 4000\n  qps:\
    \ 2000\nextenders:\n- bindVerb: bind\n  filterVerb: filter\n  httpTimeout: 30s\n  ignorable: false\n\
    \  managedResources:\n  - ignoredByScheduler: false\n    name: gpuctl.io/gpu\n  - ignoredByScheduler:\
    \ false\n    name: gpuctl.io/memory\n  - ignoredByScheduler: false\n    name: gpuctl.io/compute\n\
    \  nodeCacheCapable: true\n  preemptVerb: preempt\n  prioritizeVerb: prioritize\n  urlPrefix: http://127.0.0.1:8878/scheduler\n\
    \  weight: 1\nkind: KubeSchedulerConfiguration\nleaderElection:\n  leaderElect: true\n  resourceName:\
    \ gpuctl-scheduler\n  resourceNamespace: gpuctl-system\npercentageOfNodesToScore: 100\nprofiles:\n\
    - schedulerName: gpuctl\n"
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: gpuctl-scheduler
  namespace: gpuctl-system
  labels:
    app.kubernetes.io/name: gpuctl
    app.kubernetes.io/component: scheduler
spec:
  replicas: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: gpuctl
      app.kubernetes.io/component: scheduler
  template:
    metadata:
      labels:
        app.kubernetes.io/name: gpuctl
        app.kubernetes.io/component: scheduler
      annotations:
        gpuctl.io/settings-digest: f9daba15f5c6d90f
    spec:
      serviceAccountName: gpuctl-scheduler
      enableServiceLinks: false
      containers:
      - name: serve
        image: localhost/gpuctl:release
        args:
        - serve
        - --config=/etc/gpuctl/gpuctl.yaml
        - --namespace=gpuctl-system
        - --metrics-listen=:8879
        - --listen=127.0.0.1:8878
        - --webhook-listen=:9443
        - --usage-listen=:9444
        - --replica-name=$(POD_NAME)
        - --tls-secret=gpuctl-tls
        ports:
        - name: metrics
          containerPort: 8879
        - name: webhook
          containerPort: 9443
        - name: usage
          containerPort: 9444
        resources:
          requests:
            cpu: 200m
            memory: 256Mi
            ephemeral-storage: 256Mi
        securityContext:
          allowPrivilegeEscalation: false
          capabilities:
            drop:
            - ALL
          readOnlyRootFilesystem: true
          runAsNonRoot: true
          runAsUser: 65532
          seccompProfile:
            type: RuntimeDefault
        volumeMounts:
        - name: settings
          mountPath: /etc/gpuctl
          readOnly: true
        - name: tmp
          mountPath: /tmp
        startupProbe:
          httpGet:
            path: /healthz
            port: 8879
            scheme: HTTP
          periodSeconds: 2
          timeoutSeconds: 5
          failureThreshold: 150
        livenessProbe:
          httpGet:
            path: /healthz
            port: 8879
            scheme: HTTP
          periodSeconds: 10
          timeoutSeconds: 5
          failureThreshold: 6
        readinessProbe:
          httpGet:
            path: /readyz
            port: 8879
            scheme: HTTP
          periodSeconds: 3
          timeoutSeconds: 5
          failureThreshold: 3
        env:
        - name: POD_NAME
          valueFrom:
            fieldRef:
              fieldPath: metadata.name
      - name: kube-scheduler
        image: localhost/kube-scheduler:testbed
        command:
        - kube-scheduler
        - --config=/etc/gpuctl/scheduler.yaml
        - --secure-port=10259
        resources:
          requests:
            cpu: 100m
            memory: 128Mi
        securityContext:
          allowPrivilegeEscalation: false
          capabilities:
            drop:
            - ALL
          readOnlyRootFilesystem: true
          runAsNonRoot: true
          runAsUser: 65532
          seccompProfile:
            type: RuntimeDefault
        volumeMounts:
        - name: settings
          mountPath: /etc/gpuctl
          readOnly: true
        startupProbe:
          httpGet:
            path: /healthz
            port: 10259
            scheme: HTTPS
          periodSeconds: 2
          timeoutSeconds: 5
          failureThreshold: 150
        livenessProbe:
          httpGet:
            path: /healthz
            port: 10259
            scheme: HTTPS
          periodSeconds: 10
          timeoutSeconds: 5
          failureThreshold: 6
        readinessProbe:
          httpGet:
            path: /readyz
            port: 10259
            scheme: HTTPS
          periodSeconds: 3
          timeoutSeconds: 5
          failureThreshold: 3
      volumes:
      - name: settings
        configMap:
          name: gpuctl
      - name: tmp
        emptyDir: {}
      priorityClassName: gpuctl-critical
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
          - weight: 100
            podAffinityTerm:
              labelSelector:
                matchLabels:
                  app.kubernetes.io/name: gpuctl
                  app.kubernetes.io/component: scheduler
              topologyKey: kubernetes.io/hostname
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: gpuctl-controller
  namespace: gpuctl-system
  labels:
    app.kubernetes.io/name: gpuctl
    app.kubernetes.io/component: controller
spec:
  replicas: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: gpuctl
      app.kubernetes.io/component: controller
  template:
    metadata:
      labels:
        app.kubernetes.io/name: gpuctl
        app.kubernetes.io/component: controller
      annotations:
        gpuctl.io/settings-digest: f9daba15f5c6d90f
    spec:
      serviceAccountName: gpuctl-controller
      enableServiceLinks: false
      containers:
      - name: controller
        image: localhost/gpuctl:release
        args:
        - controller
        - --config=/etc/gpuctl/gpuctl.yaml
        - --namespace=gpuctl-system
        - --metrics-listen=:8879
        ports:
        - name: metrics
          containerPort: 8879
        resources:
          requests:
            cpu: 50m
            memory: 128Mi
            ephemeral-storage: 256Mi
        securityContext:
          allowPrivilegeEscalation: false
          capabilities:
            drop:
            - ALL
          readOnlyRootFilesystem: true
          runAsNonRoot: true
          runAsUser: 65532
          seccompProfile:
            type: RuntimeDefault
        volumeMounts:
        - name: settings
          mountPath: /etc/gpuctl
          readOnly: true
        - name: tmp
          mountPath: /tmp
        startupProbe:
          httpGet:
            path: /healthz
            port: 8879
            scheme: HTTP
          periodSeconds: 2
          timeoutSeconds: 5
          failureThreshold: 150
        livenessProbe:
          httpGet:
            path: /healthz
            port: 8879
            scheme: HTTP
          periodSeconds: 10
          timeoutSeconds: 5
          failureThreshold: 6
        readinessProbe:
          httpGet:
            path: /readyz
            port: 8879
            scheme: HTTP
          periodSeconds: 3
          timeoutSeconds: 5
          failureThreshold: 3
      volumes:
      - name: settings
        configMap:
          name: gpuctl
      - name: tmp
        emptyDir: {}
      priorityClassName: gpuctl-critical
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
          - weight: 100
            podAffinityTerm:
              labelSelector:
                matchLabels:
                  app.kubernetes.io/name: gpuctl
                  app.kubernetes.io/component: controller
              topologyKey: kubernetes.io/hostname
---
apiVersion: v1
kind: Service
metadata:
  name: gpuctl
  namespace: gpuctl-system
  labels:
    app.kubernetes.io/name: gpuctl
    app.kubernetes.io/component: scheduler
spec:
  selector:
    app.kubernetes.io/name: gpuctl
    app.kubernetes.io/component: scheduler
  ports:
  - name: webhook
    port: 9443
    targetPort: 9443
  - name: usage
    port: 9444
    targetPort: 9444
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: gpuctl-agent
  namespace: gpuctl-system
  labels:
    app.kubernetes.io/name: gpuctl
    app.kubernetes.io/component: agent
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: gpuctl
      app.kubernetes.io/component: agent
  template:
    metadata:
      labels:
        app.kubernetes.io/name: gpuctl
        app.kubernetes.io/component: agent
      annotations:
        gpuctl.io/settings-digest: f9daba15f5c6d90f
        nvidia.cdi.k8s.io/container.agent: management.nvidia.com/gpu=all
    spec:
      serviceAccountName: gpuctl-agent
      enableServiceLinks: false
      containers:
      - name: agent
        image: localhost/gpuctl:release
        args:
        - agent
        - --config=/etc/gpuctl/gpuctl.yaml
        - --namespace=gpuctl-system
        - --metrics-listen=:8879
        - --node-name=$(NODE_NAME)
        ports:
        - name: metrics
          containerPort: 8879
        resources:
          requests:
            cpu: 50m
            memory: 192Mi
            ephemeral-storage: 256Mi
        securityContext:
          privileged: true
          runAsUser: 0
        volumeMounts:
        - name: settings
          mountPath: /etc/gpuctl
          readOnly: true
        - name: tmp
          mountPath: /tmp
        - name: device-plugins
          mountPath: /var/lib/kubelet/device-plugins
        - name: pod-resources
          mountPath: /var/lib/kubelet/pod-resources
        - name: plugins-registry
          mountPath: /var/lib/kubelet/plugins_registry
        - name: dra-plugin
          mountPath: /var/lib/kubelet/plugins/gpuctl.io
        - name: state
          mountPath: /run/gpuctl
        - name: cgroups
          mountPath: /sys/fs/cgroup
        - name: cdi
          mountPath: /var/run/cdi
        startupProbe:
          httpGet:
            path: /healthz
            port: 8879
            scheme: HTTP
          periodSeconds: 2
          timeoutSeconds: 5
          failureThreshold: 150
        livenessProbe:
          httpGet:
            path: /healthz
            port: 8879
            scheme: HTTP
          periodSeconds: 10
          timeoutSeconds: 5
          failureThreshold: 6
        readinessProbe:
          httpGet:
            path: /readyz
            port: 8879
            scheme: HTTP
          periodSeconds: 3
          timeoutSeconds: 5
          failureThreshold: 3
        env:
        - name: NODE_NAME
          valueFrom:
            fieldRef:
              fieldPath: spec.nodeName
        - name: NVIDIA_VISIBLE_DEVICES
          value: all
        - name: NVIDIA_DRIVER_CAPABILITIES
          value: utility
        - name: NVIDIA_MIG_CONFIG_DEVICES
          value: all
        - name: NVIDIA_MIG_MONITOR_DEVICES
          value: all
        - name: GPUCTL_HOST_ROOT
          value: /proc/1/root
      volumes:
      - name: settings
        configMap:
          name: gpuctl
      - name: tmp
        emptyDir: {}
      - name: device-plugins
        hostPath:
          path: /var/lib/kubelet/device-plugins
          type: DirectoryOrCreate
      - name: pod-resources
        hostPath:
          path: /var/lib/kubelet/pod-resources
          type: DirectoryOrCreate
      - name: plugins-registry
        hostPath:
          path: /var/lib/kubelet/plugins_registry
          type: DirectoryOrCreate
      - name: dra-plugin
        hostPath:
          path: /var/lib/kubelet/plugins/gpuctl.io
          type: DirectoryOrCreate
      - name: state
        hostPath:
          path: /run/gpuctl
          type: DirectoryOrCreate
      - name: cgroups
        hostPath:
          path: /sys/fs/cgroup
          type: DirectoryOrCreate
      - name: cdi
        hostPath:
          path: /var/run/cdi
          type: DirectoryOrCreate
      priorityClassName: system-node-critical
      hostPID: true
      nodeSelector:
        gpuctl.io/enabled: 'true'
      tolerations:
      - operator: Exists
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpuctl-records
  labels:
    app.kubernetes.io/name: gpuctl
    app.kubernetes.io/component: admission
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - apiGroups:
      - ''
      apiVersions:
      - '*'
      operations:
      - UPDATE
      resources:
      - pods
      - pods/status
    - apiGroups:
      - ''
      apiVersions:
      - '*'
      operations:
      - CREATE
      resources:
      - pods/binding
      - bindings
  matchConditions:
  - name: caller
    expression: request.userInfo.username != 'system:serviceaccount:gpuctl-system:gpuctl-scheduler'
  variables:
  - name: new
    expression: dyn(object).metadata.?annotations.orValue({})
  - name: old
    expression: 'oldObject == null ? {} : dyn(oldObject).metadata.?annotations.orValue({})'
  validations:
  - expression: variables.new.all(k, !["gpuctl.io/allocation", "devices.gpuctl.io/", "memory.gpuctl.io/",
      "gpuctl.io/translated-from"].exists(p, k.startsWith(p)) || (k in variables.old && k in variables.new
      && variables.old[k] == variables.new[k])) && variables.old.all(k, !["gpuctl.io/allocation", "devices.gpuctl.io/",
      "memory.gpuctl.io/", "gpuctl.io/translated-from"].exists(p, k.startsWith(p)) || (k in variables.old
      && k in variables.new && variables.old[k] == variables.new[k]))
    message: only gpuctl may change gpuctl.io/allocation, the device annotations and gpuctl.io/translated-from
    reason: Forbidden
  - expression: 'dyn(object).metadata.?labels[?''gpuctl.io/translated''].orValue('''') == (oldObject ==
      null ? '''' : dyn(oldObject).metadata.?labels[?''gpuctl.io/translated''].orValue(''''))'
    message: only gpuctl may change the label gpuctl.io/translated
    reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: gpuctl-records
  labels:
    app.kubernetes.io/name: gpuctl
    app.kubernetes.io/component: admission
spec:
  policyName: gpuctl-records
  validationActions:
  - Deny
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpuctl-agents
  labels:
    app.kubernetes.io/name: gpuctl
    app.kubernetes.io/component: admission
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - apiGroups:
      - ''
      apiVersions:
      - '*'
      operations:
      - UPDATE
      resources:
      - nodes/status
    - apiGroups:
      - gpuctl.io
      apiVersions:
      - '*'
      operations:
      - CREATE
      resources:
      - gpunodes
    - apiGroups:
      - gpuctl.io
      apiVersions:
      - '*'
      operations:
      - UPDATE
      resources:
      - gpunodes/status
  matchConditions:
  - name: caller
    expression: request.userInfo.username == 'system:serviceaccount:gpuctl-system:gpuctl-agent'
  validations:
  - expression: object.metadata.name in request.userInfo.extra[?'authentication.kubernetes.io/node-name'].orValue([])
    message: an agent may describe only its own node
    reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: gpuctl-agents
  labels:
    app.kubernetes.io/name: gpuctl
    app.kubernetes.io/component: admission
spec:
  policyName: gpuctl-agents
  validationActions:
  - Deny
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpuctl-queues
  labels:
    app.kubernetes.io/name: gpuctl
    app.kubernetes.io/component: admission
spec:
  failurePolicy: Ignore
  matchConstraints:
    resourceRules:
    - apiGroups:
      - gpuctl.io
      apiVersions:
      - '*'
      operations:
      - CREATE
      resources:
      - gpuqueues
    - apiGroups:
      - gpuctl.io
      apiVersions:
      - '*'
      operations:
      - UPDATE
      resources:
      - gpuqueues
  matchConditions:
  - name: caller
    expression: params.metadata.name != object.metadata.name
  paramKind:
    apiVersion: gpuctl.io/v1alpha1
    kind: GpuQueue
  variables:
  - name: shared
    expression: object.spec.namespaces.filter(n, n in params.spec.namespaces && !(oldObject != null &&
      n in oldObject.spec.namespaces))
  validations:
  - expression: size(variables.shared) == 0
    messageExpression: '''the namespace '' + variables.shared[0] + '' is in the GpuQueue '' + params.metadata.name
      + '' already; remove it from one of the two'''
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: gpuctl-queues
  labels:
    app.kubernetes.io/name: gpuctl
    app.kubernetes.io/component: admission
spec:
  policyName: gpuctl-queues
  validationActions:
  - Deny
  paramRef:
    selector: {}
    parameterNotFoundAction: Allow
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: gpuctl
  labels:
    app.kubernetes.io/name: gpuctl
    app.kubernetes.io/component: scheduler
webhooks:
- name: translate.gpuctl.io
  admissionReviewVersions:
  - v1
  sideEffects: NoneOnDryRun
  failurePolicy: Fail
  reinvocationPolicy: IfNeeded
  timeoutSeconds: 10
  clientConfig:
    service:
      namespace: gpuctl-system
      name: gpuctl
      port: 9443
      path: /translate
  rules:
  - apiGroups:
    - ''
    apiVersions:
    - '*'
    operations:
    - CREATE
    resources:
    - pods
  namespaceSelector:
    matchExpressions:
    - key: kubernetes.io/metadata.name
      operator: NotIn
      values:
      - gpuctl-system
    - key: gpuctl.io/translate
      operator: In
      values:
      - 'true'
  matchConditions:
  - name: concerned
    expression: (object.spec.?containers.orValue([]) + object.spec.?initContainers.orValue([])).exists(c,
      c.?resources.?limits.orValue({}).exists(r, ["nvidia.com/gpu", "nvidia.com/mig-", "nvidia.com/priority",
      "aliyun.com/gpu-", "alibabacloud.com/gpu-", "tencent.com/vcuda-", "instaslice.redhat.com/", "mig.das.com/"].exists(p,
      r.startsWith(p))) || c.?resources.?requests.orValue({}).exists(r, ["nvidia.com/gpu", "nvidia.com/mig-",
      "nvidia.com/priority", "aliyun.com/gpu-", "alibabacloud.com/gpu-", "tencent.com/vcuda-", "instaslice.redhat.com/",
      "mig.das.com/"].exists(p, r.startsWith(p)))) || 'alibabacloud.com/gpu-count' in object.metadata.?annotations.orValue({})
- name: admit.gpuctl.io
  admissionReviewVersions:
  - v1
  sideEffects: None
  failurePolicy: Fail
  reinvocationPolicy: IfNeeded
  timeoutSeconds: 10
  clientConfig:
    service:
      namespace: gpuctl-system
      name: gpuctl
      port: 9443
      path: /admit
  rules:
  - apiGroups:
    - ''
    apiVersions:
    - '*'
    operations:
    - CREATE
    resources:
    - pods
  namespaceSelector:
    matchExpressions:
    - key: kubernetes.io/metadata.name
      operator: NotIn
      values:
      - gpuctl-system
  matchConditions:
  - name: concerned
    expression: (object.spec.?containers.orValue([]) + object.spec.?initContainers.orValue([])).exists(c,
      c.?resources.?limits.orValue({}).exists(r, ["gpuctl.io/"].exists(p, r.startsWith(p))) || c.?resources.?requests.orValue({}).exists(r,
      ["gpuctl.io/"].exists(p, r.startsWith(p)))) || 'gpuctl.io/group' in object.metadata.?labels.orValue({})
      || object.spec.?resourceClaims.orValue([]).exists(c, c.?resourceClaimName.orValue('').matches('^gpuctl-[0-9a-f]{20}$')
      || object.spec.?schedulerName.orValue('') == 'gpuctl')
---
apiVersion: apiregistration.k8s.io/v1
kind: APIService
metadata:
  name: v1alpha1.usage.gpuctl.io
  labels:
    app.kubernetes.io/name: gpuctl
    app.kubernetes.io/component: scheduler
spec:
  group: usage.gpuctl.io
  version: v1alpha1
  service:
    namespace: gpuctl-system
    name: gpuctl
    port: 9444
  groupPriorityMinimum: 100
  versionPriority: 100
