"""InstaSlice, in its three layouts. Its cards and bookings are in objects of its own."""

from collections.abc import Iterator
from typing import Annotated

from msgspec import Meta, Struct, field
from msgspec.structs import replace

from gpuctl.core.model.booking import Grant
from gpuctl.core.model.inventory import Mig, MigProfile, MigSlice, Node
from gpuctl.errors import InputError
from gpuctl.objects.dialects import nvidia, precut
from gpuctl.objects.dialects.base import (
    Context,
    Dialect,
    Held,
    Meaning,
    capacity,
    count,
    first_container,
    limited,
)
from gpuctl.objects.dialects.labels import Described, describe
from gpuctl.objects.meta import Wire
from gpuctl.objects.nodes import NodeObject
from gpuctl.objects.pods import Pod

SYSTEM = "instaslice"
GROUP = "inference.redhat.com"
GATE = "instaslice.redhat.com/accelerator"
_NODE_KINDS = ("Instaslice", "NodeAccelerator")
_PREFIXES = ("instaslice.redhat.com/mig-", "mig.das.com/")


class _Place(Wire):
    start: Annotated[int, Meta(ge=0, lt=64)] = 0
    size: Annotated[int, Meta(ge=1, le=64)] = 1


class _Profile(Wire):
    profile: str = ""
    placements: tuple[_Place, ...] = ()


class _Reference(Wire):
    uid: str = ""


class _Allocation(_Place):
    profile: str = ""
    gpu_uuid: str = field(default="", name="gpuUUID")
    nodename: str = ""
    mig_placement: _Place | None = None
    pod_ref: _Reference | None = None


class _Gpu(Wire):
    gpu_uuid: str
    gpu_name: str = ""


class _Resources(Wire):
    node_gpus: tuple[_Gpu, ...] = ()
    mig_placement: dict[str, _Profile] = {}


class _Body(Wire):
    """Spec and status together: no two layouts use one key differently."""

    gpus: dict[str, str] = field(default_factory=dict, name="MigGPUUUID")
    migplacement: tuple[_Profile, ...] = ()
    allocations: dict[str, _Allocation] = {}
    pod_allocation_requests: dict[str, _Allocation] = {}
    pod_allocation_results: dict[str, _Allocation] = {}
    node_resources: _Resources = field(default_factory=_Resources)


class _State(Struct):
    nodes: dict[str, _Body]
    allocations: dict[str, list[_Allocation]]
    """By pod UID."""


def _read_state(context: Context) -> _State:
    state = _State({}, {})
    for kind in _NODE_KINDS:
        for name, body in context.read(GROUP, kind, _Body).items():
            state.nodes[name] = body
            for uid, each in (body.allocations | body.pod_allocation_results).items():
                asked = body.pod_allocation_requests.get(uid, each)
                state.allocations[uid] = [replace(each, profile=asked.profile, nodename=name)]
    for claim in context.read(GROUP, "AllocationClaim", _Allocation).values():
        if claim.pod_ref:
            state.allocations.setdefault(claim.pod_ref.uid, []).append(claim)
    return state


def _profiles(body: _Body, described: Described) -> Iterator[MigProfile]:
    listed = {each.profile: each for each in body.migplacement} | body.node_resources.mig_placement
    for name, each in listed.items():
        if each.placements:
            usual = precut.profile_of(name, described)
            starts = tuple(place.start for place in each.placements)
            most = min(usual.max_count, len(starts))
            yield replace(usual, size=each.placements[0].size, starts=starts, max_count=most)


class InstaSlice(Dialect):
    def prepare(self, context: Context) -> None:
        context.once(SYSTEM, _read_state)

    def meaning(self, pod: Pod, context: Context) -> Meaning | None:
        """Whatever the quantity, a container gets one slice."""
        asks = []
        for blank, amounts in limited(pod, *_PREFIXES):
            names = [n for n in amounts if n.startswith(_PREFIXES) and count(amounts, n)]
            for name in names[:1]:
                profile = name.rpartition("/")[2].removeprefix("mig-")
                asks.append(nvidia.slice_ask(blank, precut.profile_name(profile)))
        return Meaning(tuple(asks), ((SYSTEM, tuple(asks)),)) if asks else None

    def node(self, host: Node, raw: NodeObject, context: Context) -> Node | None:
        body = context.once(SYSTEM, _read_state).nodes.get(host.name, _Body())
        for kind in _NODE_KINDS:
            if problem := context.unreadable.get((kind, host.name)):
                raise InputError(problem)
        gpus = body.gpus | {each.gpu_uuid: each.gpu_name for each in body.node_resources.node_gpus}
        offered = [n for n in raw.status.capacity if n.startswith(_PREFIXES) and capacity(raw, n)]
        if not gpus and not offered:
            return None
        if not gpus:
            context.warnings.append(
                f"Node {host.name} runs InstaSlice, whose layout is not in the input; add "
                "`kubectl get instaslices -A -o json`"
            )
        cards = []
        whole = max((capacity(raw, name) for name in offered if "7g." in name), default=0)
        unnamed = whole or count(host.labels, "nvidia.com/gpu.count") or 1
        for index, uuid in enumerate(sorted(gpus) or [""] * len(describe(host).cards("", unnamed))):
            described = describe(host, gpus.get(uuid, ""))
            profiles = tuple(_profiles(body, described)) or _usual_profiles(described, offered)
            card = described.cards(host.name, index + 1)[index]
            cards.append(
                replace(card, uuid=uuid or card.uuid, mig=Mig(profiles), enforcement="mig")
            )
        return replace(host, cards=tuple(cards), system=SYSTEM)

    def held(self, pod: Pod, node: Node | None, context: Context) -> Held | None:
        allocations = context.once(SYSTEM, _read_state).allocations.get(pod.metadata.uid, [])
        migs = {card.uuid: card.mig for card in node.cards if card.mig} if node else {}
        grants = []
        for each in allocations:
            mig = migs.get(each.gpu_uuid) or Mig((), compute_slices=7)
            named = (profile for profile in mig.profiles if profile.name == each.profile)
            profile = next(named, None) or precut.profile_of(each.profile, Described())
            place = each.mig_placement or each
            grants.append(
                Grant(
                    first_container(pod),
                    each.gpu_uuid,
                    profile.memory_mib,
                    mig.compute_of(profile),
                    MigSlice(profile.name, place.start, place.size),
                )
            )
        return Held(allocations[0].nodename, tuple(grants)) if grants else None


def _usual_profiles(described: Described, offered: list[str]) -> tuple[MigProfile, ...]:
    if described.known and described.known.mig_profiles:
        return described.known.mig_profiles
    names = (precut.profile_name(each.rpartition("/")[2].removeprefix("mig-")) for each in offered)
    return tuple(precut.profile_of(name, described) for name in names if name[:1].isdigit())
