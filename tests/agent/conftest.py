import functools

import pytest

from tests.agent.rigs import EmulatedRig, NvmlRig


@pytest.fixture(params=[EmulatedRig, NvmlRig], ids=["emulator", "nvml"])
def make_rig(request, tmp_path):
    """Runs a test once on each driver."""
    (tmp_path / "rig").mkdir()
    return functools.partial(request.param, tmp_path / "rig")
