"""`gpuctl audit`: do the records, the cards, the kubelets' reports and `serve`'s ledger agree?"""

from collections import Counter
from collections.abc import Iterator

from msgspec import Struct

from gpuctl.core.ledger.overbooking import overbookings
from gpuctl.core.model.booking import Booking, charges
from gpuctl.core.model.inventory import GPUCTL
from gpuctl.inputs.dump import Dump
from gpuctl.inputs.model import Snapshot
from gpuctl.objects.gpupods import GpuPod
from gpuctl.objects.gpus import read_tenants
from gpuctl.objects.installation import USAGE_GROUP


class Finding(Struct, frozen=True, order=True):
    node: str
    check: str
    pods: tuple[str, ...]
    message: str


class Audit(Struct):
    findings: list[Finding]
    unchecked: list[str]
    """What could not be compared, and why."""
    pods: int


def audit(dump: Dump, snapshot: Snapshot) -> Audit:
    ledger, findings, unchecked = snapshot.ledger, [], []
    own = {node.name for node in ledger.nodes() if node.system == GPUCTL and node.cards}
    for node in ledger.nodes():
        books = ledger.books(node.name)
        if node.name in snapshot.unseen_nodes:
            unchecked.append(f"the cards of {node.name}, which is not in the input")
            continue
        for each in overbookings(books):
            message = f"card {each.uuid}: {each.problem}"
            findings.append(Finding(node.name, "overbooked", each.pods, message))
        for uid in books.unsettled if node.name in own else ():
            message = "it may be using cards, and no record says which"
            findings.append(Finding(node.name, "no-record", (books.bookings[uid].key,), message))

    bound = (pod.bound for pod in snapshot.state.pods.values())
    holders = {b.uid: b for b in bound if b and b.grants and b.node in own}
    for uid, gpupod in snapshot.gpupods.items():
        if booking := ledger.booking(uid):
            findings += _against_kubelet(booking, gpupod)
    if unreported := sorted({b.node for b in holders.values() if b.uid not in snapshot.gpupods}):
        unchecked.append(f"what some containers hold on {', '.join(unreported[:5])}: no GpuPod")
    if dump.custom[USAGE_GROUP, "Gpu"]:
        findings += _against_serve(dump, holders, own)
    elif own:
        unchecked.append("serve's ledger: `kubectl get gpus` has no answer, or is not in the input")
    return Audit(sorted(findings), unchecked, sum(bool(b.grants) for b in ledger.bookings()))


def _against_kubelet(booking: Booking, gpupod: GpuPod) -> Iterator[Finding]:
    pods = (booking.key,)
    if gpupod.doomed:
        yield Finding(booking.node, gpupod.state.lower(), pods, gpupod.message)
    for each in gpupod.containers:
        held = Counter((d.uuid, d.memory_mib, d.compute, d.grant("").mig) for d in each.devices)
        grants = [grant for grant in booking.grants if grant.container == each.name]
        if held != Counter((g.uuid, g.memory_mib, g.compute, g.mig) for g in grants):
            has = ", ".join(f"{d.memory_mib} MiB of {d.uuid}" for d in each.devices)
            says = ", ".join(f"{g.memory_mib} MiB of {g.uuid}" for g in grants) or "nothing"
            message = f"container {each.name} holds {has}, but its record says {says}"
            yield Finding(booking.node, "hand-off", pods, message)


def _against_serve(dump: Dump, holders: dict[str, Booking], own: set[str]) -> Iterator[Finding]:
    recorded = {
        (booking.node, charge.uuid, booking.key): (charge.memory_mib, charge.compute)
        for booking in holders.values()
        for charge in charges(booking.grants)
    }
    believed = {
        (node, uuid, f"{tenant.namespace}/{tenant.name}"): (tenant.memory_mib, tenant.compute)
        for gpu in dump.custom[USAGE_GROUP, "Gpu"].values()
        for node, uuid, tenant in read_tenants(gpu)
        if not tenant.tentative and node in own
    }
    for key in recorded.keys() | believed.keys():
        if recorded.get(key) != believed.get(key):
            says, has = (
                "{} MiB and {} compute".format(*side[key]) if key in side else "nothing"
                for side in (recorded, believed)
            )
            message = f"card {key[1]}: the record says {says}, but serve's ledger has {has}"
            yield Finding(key[0], "ledger", (key[2],), message)
