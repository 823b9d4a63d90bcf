"""When `serve` stops trusting its watches."""

import asyncio

from gpuctl.kube.client import ApiError
from gpuctl.scheduling.state import ClusterState
from gpuctl.server.informers import Informers
from tests.virtual_time import now_s, on_virtual_time


class Unreachable:
    async def pages(self, *_):
        raise ApiError(0, "no answer")
        yield


@on_virtual_time
async def test_a_watch_that_breaks_is_down_after_ten_seconds_however_often_that_is_asked():
    informers = Informers(Unreachable(), ClusterState(), "gpuctl-system")
    assert informers.problem() is None
    watching = asyncio.create_task(informers.pods.run())
    while informers.problem() is None:
        await asyncio.sleep(0.01)
    assert 10 <= now_s() < 10.02 and "/api/v1/pods is down" in informers.problem()
    watching.cancel()
    await asyncio.wait([watching])
