"""The names that gpuctl reads and writes in a cluster."""

GROUP = "gpuctl.io"
API_VERSION = f"{GROUP}/v1alpha1"
PREFIX = f"{GROUP}/"
NAMESPACE = "gpuctl-system"
SCHEDULER = "gpuctl"
DIRECT_SCHEDULER = "gpuctl-direct"
"""`serve` binds these pods by itself."""
CLAIMS_SCHEDULER = "gpuctl-claims"
"""With `handOff: dra`, the scheduler profile for pods that also have other drivers' claims."""

# Resources.
GPU = f"{PREFIX}gpu"
MEMORY = f"{PREFIX}memory"
COMPUTE = f"{PREFIX}compute"
RESOURCES = (GPU, MEMORY, COMPUTE)

# Annotations that a pod's author writes.
MODEL = f"{PREFIX}model"
MIG = f"{PREFIX}mig"
POLICY = f"{PREFIX}policy"
NVLINK = f"{PREFIX}nvlink"
HARD_LIMIT = f"{PREFIX}hard-limit"
HAND_OFF = f"{PREFIX}hand-off"
"""Also a Node's label, which overrides the setting `handOff` there."""
LIBRARY_LIMIT = f"{PREFIX}library-limit"
"""`false` declines the limit library, and `memory` declines its limit on compute."""
REPLICAS_APART = f"{PREFIX}replicas-apart"
CARD_ANNOTATIONS = (MODEL, MIG, POLICY, NVLINK, HARD_LIMIT, HAND_OFF, LIBRARY_LIMIT, REPLICAS_APART)
GROUP_MIN = f"{PREFIX}group-min"
GROUP_WITHIN = f"{PREFIX}group-within"
GROUP_NEAR = f"{PREFIX}group-near"

GROUP_LABEL = f"{PREFIX}group"
GROUP_ROLE = f"{PREFIX}group-role"
ROLE_MIN = f"{PREFIX}role-min"
ROLE_SEGMENTS = f"{PREFIX}role-segments"

# Annotations that gpuctl writes on a pod.
ALLOCATION = f"{PREFIX}allocation"
GROUP_STATE = f"{PREFIX}group-state"
"""On a bound member: ``started`` or ``evicting``, a colon and the pod's UID."""
CLAIMS = f"{PREFIX}claims"
"""The entries of `spec.resourceClaims` that its author wrote, and that its limits stand for."""
CHOSEN = f"{PREFIX}scheduler-chosen"
"""The webhook, and not the pod's author, has named direct binding."""
UNLISTED = f"{PREFIX}not-direct"
"""The field that the webhook found off the allow-list, in a pod that names direct binding."""
LODGER = f"{PREFIX}on-kept-cards"
"""The UID of a guest that was bound to cards which were kept for another workload."""
BEHIND = f"{PREFIX}waits-behind"
"""On the replacement of an idle pod: the UID of the pod to which that one gave way."""
ROOM = f"{PREFIX}room"
"""On a pod for which others were evicted, or cards are kept: where, and until when."""
WAITING = f"{PREFIX}waiting"
"""On a waiting pod: its place in its queue's line, and when it is due."""
SURGING = f"{PREFIX}surging"
"""A label of a pod that is being moved while it runs: the revision that it has left."""
RETRY = f"{PREFIX}retry"
"""Changed only to make kube-scheduler look at a waiting pod again."""
NODE_CONDITION = "GpuUnhealthy"
"""True on a Node that has a dead card."""
UNTRACKED = f"{PREFIX}untracked"
"""The UID of a pod whose Job's finalizer gpuctl has taken off, just before evicting it."""
RECLAIM_BY = f"{PREFIX}reclaim-by"
"""On a borrower that delays a reclaim: the time by which it must have gone."""
RECREATED_FROM = f"{PREFIX}recreated-from"
"""The UID of the pod of the same name whose room another scheduler's pod got first."""
LOST_POD = f"{PREFIX}lost-pod"
"""The same UID, as a label of the ConfigMap that has the copy until it is created."""

RECLAIM_EXEMPT = f"{PREFIX}reclaim-exempt"
"""A Namespace's label. If `true`, no guarantee is taken from its pods, unless it is in a queue."""
GUEST = f"{PREFIX}guest"
"""On a pod, as a label or an annotation."""

BACKLOG_GATE = f"{PREFIX}backlog"
"""The scheduling gate of a pod that fitted nowhere when it joined a long backlog."""

SCALE_UP = f"{PREFIX}scale-up"
"""On a waiting pod: that a node is coming for it, or why none is."""
TENANT = f"{PREFIX}tenant"
"""A label of bound GPU pods and of placeholders, while there are pools."""
PLACEHOLDER = f"{PREFIX}placeholder"

# On a Node.
MARKS = f"{PREFIX}marks"
"""Those of its annotations and resources that gpuctl has added, and so may remove."""
NO_CARDS_TAINT = f"{PREFIX}no-cards"
"""On a pool's node that offered no cards in time, in place of the startup taint."""
UNNEEDED_TAINT = f"{PREFIX}unneeded"
"""On an empty node of Karpenter's, while only pods that it cannot take are waiting."""
REPACK_TAINT = f"{PREFIX}repack"

CORDON_REASONS = f"{PREFIX}cordon-reasons"
"""On a GpuNode: a JSON object from each UUID in `spec.disabledDevices` to the operator's reason."""
CORDONED_CARDS = f"{PREFIX}cordoned-cards"
"""On a Node that was released: the same for the cards that had been cordoned singly."""

OVERUSE = f"{PREFIX}overuse"
"""On a Namespace, as a label or an annotation: `warn` or `evict`."""
MAY_DECLINE_LIBRARY = f"{PREFIX}may-decline-library"
"""A Namespace's label. Only if it is `true` does a pod's `LIBRARY_LIMIT` count."""

# Leases, in gpuctl's namespace.
HEARTBEAT_LABEL = f"{PREFIX}heartbeat"
SCHEDULER_LEASE = "gpuctl-scheduler"
CONTROLLER_LEASE = "gpuctl-controller"
HEARTBEAT_PREFIX = "node."

GPU_RESOURCE_PREFIXES = (
    PREFIX,
    "nvidia.com/gpu",
    "nvidia.com/mig-",
    "nvidia.com/priority",
    "aliyun.com/gpu-",
    "alibabacloud.com/gpu-",
    "tencent.com/vcuda-",
    "instaslice.redhat.com/",
    "mig.das.com/",
)
"""Resources that are booked card by card, and so are never counted as plain node totals."""


def heartbeat_lease(node: str) -> str:
    """The name of the Lease that a node's agent renews. The prefix keeps it off the two above."""
    return HEARTBEAT_PREFIX + node


def is_foreign_gpu(resource: str) -> bool:
    """Whether it is another system's name for NVIDIA cards, or for part of one."""
    return resource.startswith(GPU_RESOURCE_PREFIXES) and not resource.startswith(PREFIX)
