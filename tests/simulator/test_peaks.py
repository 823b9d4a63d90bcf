"""A file of use, in the forms that Prometheus and Grafana give it."""

import json

import pytest

from gpuctl.errors import InputError
from gpuctl.simulator.peaks import read_peaks

PANEL = "Time,ml/chat-0\n2027-01-01 00:00:00,900\n2027-01-05 00:00:00,4000\n"


def reply(*series):
    result = [
        {"metric": {"namespace": "ml", "pod": "chat-0", **labels}, "values": [[0, a], [345600, b]]}
        for labels, a, b in series
    ]
    return json.dumps({"status": "success", "data": {"resultType": "matrix", "result": result}})


MEMORY = {"__name__": "DCGM_FI_DEV_FB_USED"}, "900", "4000"


@pytest.mark.parametrize(
    ("text", "busy"),
    [
        (PANEL, None),
        (PANEL.replace("\n", "\r"), None),
        (f"# a query\n{reply(MEMORY)}", None),
        (reply(({}, str(900 << 20), str(4000 << 20))), None),
        (reply(MEMORY, ({"__name__": "DCGM_FI_DEV_GPU_UTIL"}, "5", "35")), 35),
        ('namespace;pod;peak_mib;gpu_util;days\nml;chat-0;4000;"35,5 %";8\n', 35.5),
    ],
)
def test_each_form_gives_the_peak_the_compute_and_the_period(text, busy, tmp_path):
    (path := tmp_path / "use").write_bytes(text.encode())
    usage = read_peaks(str(path))
    assert (dict(usage), usage.busiest(usage), usage.days(usage)) == ({"ml/chat-0": 4000}, busy, 8)


@pytest.mark.parametrize("name", ["DCGM_FI_DEV_FB_FREE", "container_memory_usage_bytes", None])
def test_what_is_not_a_cards_memory_in_use_is_refused(name, tmp_path):
    (path := tmp_path / "use").write_text(reply(({"__name__": name} if name else {}, "97", "100")))
    with pytest.raises(InputError, match=r"not the GPU memory|are not memory"):
        read_peaks(str(path))
