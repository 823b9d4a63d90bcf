"""The series for the promises, read as Prometheus would."""

from tests.simulation.test_guarantees import job, pods
from tests.simulation.world import staged
from tests.virtual_time import on_virtual_time


async def scrape(world):
    await (metrics := world.leader.serve.metrics).snapshot()
    return lambda name, **labels: metrics.registry.get_sample_value(name, labels)


@on_virtual_time
async def test_a_queues_figures_waits_evictions_and_idleness():
    async with staged(a=3) as world:
        world.add_queue("red", 2, limit=3)
        pods(world, "kept", "default", 2, budget=0, idle_after_s=0)
        pods(world, "plain", "default")
        await world.wait(10)
        pods(world, "owner", "red", 2)
        await world.wait(2000)
        value = await scrape(world)
        kinds = ("guaranteed", "limit", "used", "waiting")
        assert [value("gpuctl_queue_cards", queue="red", kind=k) for k in kinds] == [2, 3, 1, 1]
        assert round(value("gpuctl_guarantee_wait_seconds", queue="red")) == 2000
        assert value("gpuctl_evictions_total", cause="reclaimed") == 1
        waits = (value("gpuctl_wait_seconds_bucket", queue="red", le=le) for le in ("5.0", "60.0"))
        assert list(waits) == [0, 1]
        assert value("gpuctl_idle_cards", namespace="default", queue="") == 2


@on_virtual_time
async def test_a_group_is_broken_after_ten_minutes_of_repair():
    async with staged(a=1, b=1) as world:
        job(world, "train", "default", 2, minimum=2)
        for step, state in ((lambda: None, "running"), (lambda: world.drain("a"), "repairing")):
            step()
            await world.wait(100)
            assert (await scrape(world))("gpuctl_groups", namespace="default", state=state) == 1
        await world.wait(600)
        assert (await scrape(world))("gpuctl_groups", namespace="default", state="broken") == 1
