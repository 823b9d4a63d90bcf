"""A clean stop. The kubelet fails each GPU pod that it admits while no agent is registered."""

import asyncio
import logging

from gpuctl.agent import tenants
from gpuctl.agent.informers import Informers
from gpuctl.agent.status.gpunode import Publisher
from gpuctl.errors import RunError
from gpuctl.objects.gpunodes import readiness

log = logging.getLogger(__name__)

_LIMIT_S = 10.0  # well inside a pod's usual 30 s of grace
_IN_FLIGHT_S = 1.0  # for `serve` to hear of it, and for the Bindings that it has sent to land
_POLL_S = 0.05


async def shut_down(publisher: Publisher, informers: Informers) -> None:
    """Close the node to new GPU pods, and wait for those that are on their way."""
    try:
        async with asyncio.timeout(_LIMIT_S):
            await publisher.resign()
            while (gpunode := informers.gpunode()) and readiness(gpunode):
                await asyncio.sleep(_POLL_S)
            await asyncio.sleep(_IN_FLIGHT_S)
            while _awaits_admission(informers):
                await asyncio.sleep(_POLL_S)
    except (RunError, TimeoutError) as error:
        why = str(error) or "the controller or the kubelet did not answer in time"
        log.warning("stopping although GPU pods may be on their way here error=%s", why)


def _awaits_admission(informers: Informers) -> bool:
    return any(not pod.status.start_time for pod in tenants.with_gpus(informers.pods.items))
