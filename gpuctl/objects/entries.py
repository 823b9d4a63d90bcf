"""`serve`'s ledger as JSON, for comparing it with the records from outside."""

from collections.abc import Iterable

from gpuctl.core.model.booking import Booking, Grant
from gpuctl.objects.meta import Json


def encode_grant(grant: Grant) -> Json:
    device: Json = {
        "container": grant.container,
        "uuid": grant.uuid,
        "memoryMiB": grant.memory_mib,
        "compute": grant.compute,
    }
    if place := grant.mig:
        device["mig"] = {"profile": place.profile, "start": place.start, "size": place.size}
    return device


def encode_entries(bookings: Iterable[Booking]) -> Json:
    """Pods that hold no card are left out."""
    pods = [
        {
            "uid": each.uid,
            "namespace": each.namespace,
            "name": each.name,
            "node": each.node,
            "devices": [encode_grant(grant) for grant in each.grants],
        }
        for each in bookings
        if each.grants
    ]
    return {"version": 1, "pods": pods}
