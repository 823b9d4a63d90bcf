"""Which faults take a card out, and for how long."""

import asyncio

import pytest

from gpuctl.agent.gpu.base import CardEvent, Sample
from gpuctl.agent.gpu.health import Health
from tests.virtual_time import on_virtual_time

FINE = Sample(4, 0)


async def fault_after(health, seconds, sample=FINE):
    await asyncio.sleep(seconds)
    health.answered("GPU-a", sample)
    return health.fault("GPU-a")


@pytest.mark.parametrize(
    ("xid", "lasts"),
    [
        *((xid, "not at all") for xid in (13, 31, 43, 45, 63, 68, 109, 999)),
        *((xid, "a minute") for xid in (94, 149, 154)),
        *((xid, "until a reset") for xid in (46, 48, 79, 110, 136, 155, 156, 158)),
    ],
)
@on_virtual_time
async def test_how_long_an_xid_lasts(tmp_path, xid, lasts):
    health = Health(tmp_path / "faults.json", 60, [999])
    health.event(CardEvent("GPU-a", "xid", xid))
    out = [bool(await fault_after(health, seconds)) for seconds in (59, 1, 86400)]
    assert sum(out) == {"not at all": 0, "a minute": 1, "until a reset": 3}[lasts]


@on_virtual_time
async def test_each_failure_starts_the_wait_again_and_the_first_reason_is_kept(tmp_path):
    health = Health(tmp_path / "faults.json", 60, ())
    health.fail("GPU-a", "cause")
    await asyncio.sleep(50)
    health.fail("GPU-a", "effect")
    assert [await fault_after(health, 59), await fault_after(health, 1)] == ["cause", ""]


@on_virtual_time
async def test_faults_outlast_a_restart(tmp_path):
    health = Health(tmp_path / "faults.json", 60, ())
    health.fail("GPU-a", "hung")
    health.event(CardEvent("GPU-b", "double-bit-ecc"))
    await asyncio.sleep(3600)
    health = Health(tmp_path / "faults.json", 60, ())
    assert [await fault_after(health, 0), await fault_after(health, 60)] == ["hung", ""]
    assert health.fault("GPU-b") == "double-bit ECC error"
    health.clear("GPU-b", "the time of an earlier fault")
    assert health.fault("GPU-b") == "double-bit ECC error"
    health.clear("GPU-b", Health(tmp_path / "faults.json", 60, ()).fatal_since["GPU-b"])
    assert Health(tmp_path / "faults.json", 60, ()).fault("GPU-b") == ""


@on_virtual_time
async def test_only_the_driver_lifts_a_recovery_action(tmp_path):
    health = Health(tmp_path / "faults.json", 60, ())
    assert "reboot of the node" in await fault_after(health, 0, Sample(4, 0, recovery_action=2))
    assert health.fatal_since == {}
    assert await fault_after(health, 3600, Sample(4, 0, recovery_action=None))
    assert "action 42" in await fault_after(health, 2, Sample(4, 0, recovery_action=42))
    assert await fault_after(health, 2) == ""
