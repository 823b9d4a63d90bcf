"""Which parts of DRA the API server has turned on.

No version tells, as each has a gate. A field whose gate is off is dropped in silence, so a dry run
shows what survives.
"""

import asyncio
import math
from typing import NamedTuple

from gpuctl.core.model.inventory import Card, Mig, MigProfile
from gpuctl.kube import paths
from gpuctl.kube.client import Client, tolerate
from gpuctl.kube.decoding import decode
from gpuctl.objects import resource_slices
from gpuctl.objects.meta import Json
from gpuctl.objects.resource_slices import Counters

RECHECK_S = 300.0
_CALL_S = 4.0
_NAME = "gpuctl-trial"
_MIG = Mig((MigProfile("1g.10gb", 1, 1, 1, (0,), 1),))


class Features(NamedTuple):
    has_capacity: bool
    """DRAConsumableCapacity, without which a claim cannot ask for part of a device."""
    counters: Counters


class DraFeatures:
    """Asks again now and then, as a control plane is upgraded under a running `serve`."""

    def __init__(self, client: Client) -> None:
        self._client, self._lock = client, asyncio.Lock()
        self._found, self._found_s = Features(False, Counters.NOWHERE), -math.inf

    async def get(self) -> Features:
        """Raises `ApiError`."""
        async with self._lock:
            now_s = asyncio.get_running_loop().time()
            if now_s >= self._found_s + RECHECK_S:
                self._found, self._found_s = await self._find(), now_s
        return self._found

    async def _find(self) -> Features:
        stored = await self._try({"devices": [{"name": _NAME, "allowMultipleAllocations": True}]})
        if not stored["devices"][0].get("allowMultipleAllocations"):
            return Features(False, Counters.NOWHERE)
        card = Card(uuid=_NAME, index=0, model=_NAME, memory_mib=1)
        with tolerate(422):
            stored = await self._try(*resource_slices.cut_card(card, _MIG, Counters.WITH_DEVICES))
            is_kept = "sharedCounters" in stored
            return Features(True, Counters.WITH_DEVICES if is_kept else Counters.NOWHERE)
        return Features(True, Counters.APART)

    async def _try(self, part: Json) -> Json:
        body = resource_slices.encode_slice(_NAME, _NAME, part, 1, 1)
        reply = await self._client.request(
            "POST", paths.resource_slices(), body, params={"dryRun": "All"}, timeout_s=_CALL_S
        )
        spec: Json = decode(reply, Json)["spec"]
        return spec
