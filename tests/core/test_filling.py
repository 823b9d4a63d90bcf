import numpy as np
import pytest

from gpuctl.core.policies.lookahead.host_leftover import GPU_STEPS, expected_leftover


def leftover(*pods, stop_chance=1e-9):
    """Each pod is its GPU and its host resource, and all are as likely."""
    gpu, host = np.array(pods, dtype=float).reshape(-1, 2).T
    steps = expected_leftover(gpu, host, np.ones(len(pods)), stop_chance)
    try:
        while True:
            next(steps)
    except StopIteration as end:
        return end.value


@pytest.mark.parametrize(("free", "left"), [((8, 16), 4), ((4, 16), 0), ((4, 64), 0), ((8, 3), 8)])
def test_gpu_is_left_when_the_host_runs_out_first(free, left):
    assert leftover((1, 4))[free] == pytest.approx(left, abs=1e-4)


@pytest.mark.parametrize("hungry", [(1, 8), (0, 8)])
def test_a_node_is_spared_the_pods_that_would_strand_its_gpu(hungry):
    assert leftover((1, 1), hungry)[8, 8] == pytest.approx(0, abs=1e-4)


def test_a_rare_pod_that_fits_is_not_counted_on():
    left = leftover((1, 1), *[(1, 8)] * 99, stop_chance=0.01)
    assert left[1, 1] == pytest.approx(0.5)


@pytest.mark.parametrize("pods", [(), [(0, 0)], [(1000, 1)], [(1, 1000)]])
def test_all_gpu_is_left_if_no_pod_takes_any(pods):
    assert np.allclose(leftover(*pods), np.arange(GPU_STEPS + 1)[:, None])
