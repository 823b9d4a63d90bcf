import asyncio

import pytest

from gpuctl.server.pacing import Rush
from tests import virtual_time
from tests.virtual_time import now_s


@pytest.mark.parametrize(("lasts_s", "reported_s"), [(0, 0), (5, 5), (100, 30)])
def test_a_report_waits_for_the_end_of_a_rush_but_not_for_ever(lasts_s, reported_s):
    async def bind(rush):
        while now_s() < lasts_s:
            with rush.binding():
                await asyncio.sleep(0.01)
            await asyncio.sleep(0.02)

    async def main():
        binding = asyncio.create_task(bind(rush := Rush()))
        await asyncio.sleep(0)
        await rush.until_lull()
        assert now_s() == pytest.approx(reported_s, abs=0.11)
        await binding

    virtual_time.run(main())
