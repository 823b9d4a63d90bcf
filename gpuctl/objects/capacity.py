"""What a node's labels say of the machine: its type, its place, and how it is paid for."""

import re
from collections.abc import Mapping

from gpuctl.core.model.constraints import Requirement

Labels = Mapping[str, str]

ON_DEMAND, SPOT, RESERVED, OWNED = "on-demand", "spot", "reserved", "owned"
COMMITTED = (RESERVED, OWNED)
"""The capacity types that are paid for whether they are used or not."""

INSTANCE_TYPE = "node.kubernetes.io/instance-type"
REGION, ZONE = "topology.kubernetes.io/region", "topology.kubernetes.io/zone"
ARCH, USUAL_ARCH = "kubernetes.io/arch", "amd64"
OWN_CAPACITY_TYPE = "gpuctl.io/capacity-type"
"""For nodes that no cloud labels, such as those that one owns."""

# Each label, with its values for on-demand (None: the label is absent) and for spot.
_LABELS: dict[str, tuple[str | None, str]] = {
    OWN_CAPACITY_TYPE: (ON_DEMAND, SPOT),
    "karpenter.sh/capacity-type": (ON_DEMAND, SPOT),
    "eks.amazonaws.com/capacityType": ("ON_DEMAND", "SPOT"),
    "kubernetes.azure.com/scalesetpriority": (None, SPOT),
    "node.kubernetes.io/lifecycle": (None, SPOT),
}
_GKE_SPOT = ("cloud.google.com/gke-spot", "cloud.google.com/gke-preemptible")
_GKE_RESERVATION = "cloud.google.com/reservation-name"
CAPACITY_LABELS = (*_LABELS, *_GKE_SPOT, _GKE_RESERVATION)
_NAMES = {
    **dict.fromkeys(("ondemand", "regular", "normal", "payasyougo"), ON_DEMAND),
    **dict.fromkeys((SPOT, "preemptible", "ec2spot"), SPOT),
    **dict.fromkeys((RESERVED, "reservation", "capacityblock", "committed"), RESERVED),
    **dict.fromkeys((OWNED, "onprem", "onpremises"), OWNED),
}
_ZONE_OF_REGION = re.compile(r"(.*[0-9])-?[a-z]|([a-z0-9]+)-[0-9]")


def capacity_named(written: str) -> str | None:
    """The capacity type that a label's value or a table's cell means, if any."""
    return _NAMES.get(re.sub(r"[\s_-]", "", written.casefold()))


def capacity_type_of(labels: Labels) -> str:
    named = [capacity_named(labels[key]) for key in _LABELS if key in labels]
    if SPOT in named or any(labels.get(key) == "true" for key in _GKE_SPOT):
        return SPOT
    usual = RESERVED if labels.get(_GKE_RESERVATION) else ON_DEMAND
    return next((each for each in named if each in COMMITTED), usual)


def spot_marks(labels: Labels) -> list[Requirement]:
    """Requirements that no spot node with these labels meets, and that every other node does."""
    keys = [key for key in _LABELS if capacity_named(labels.get(key, "")) == SPOT]
    keys += [key for key in _GKE_SPOT if labels.get(key) == "true"]
    return [Requirement(key, "NotIn", (labels[key],)) for key in keys]


def bought_as(labels: Labels, capacity_type: str) -> dict[str, str]:
    """The labels that the same machine would have on demand, or as a spot node."""
    changed = {
        k: v for k, v in labels.items() if k not in CAPACITY_LABELS and "reservation" not in k
    }
    for key in _LABELS.keys() & labels.keys():
        on_demand, spot = _LABELS[key]
        if value := spot if capacity_type == SPOT else on_demand:
            changed[key] = value
    if capacity_type_of(changed) != capacity_type:
        changed[OWN_CAPACITY_TYPE] = capacity_type
    return changed


def instance_type_of(labels: Labels) -> str:
    return labels.get(INSTANCE_TYPE) or labels.get("beta.kubernetes.io/instance-type", "")


def region_of(labels: Labels) -> str:
    """By its label, or else by a zone that is named as the large clouds name theirs."""
    zone = _ZONE_OF_REGION.fullmatch(labels.get(ZONE, ""))
    return labels.get(REGION) or (zone[1] or zone[2] if zone else "")
