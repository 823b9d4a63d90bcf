"""Tables as people save them, and input at the edge of its limits."""

import json

import pytest

from gpuctl.simulator.peaks import read_peaks
from tests.inputs.written import GPU, node
from tests.running import ROOT, run, simulate


@pytest.mark.parametrize(
    "text",
    [
        "namespace,pod,peak_gb\nml,a,1.5\n",
        "Namespace;Pod;Peak (GiB)\r\nml;a;1,5\r\nTotal;;1,5\r\n",
        "GPU memory, last week\n\nnamespace,pod,peak_bytes\nml,a,1610612736\n",
        'namespace,pod,peak_mib\nml,a,"1,536"\n',
        "namespace\tpod\tpeak\nml\ta\t1.5Gi\n",
    ],
)
def test_peaks_are_read_in_their_own_unit(text, tmp_path):
    (path := tmp_path / "peaks.csv").write_text(text)
    assert read_peaks(str(path)) == {"ml/a": 1536}


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("namespace,pod,peak_mib\nml,a,5.2\n", "another unit"),
        ("namespace,pod,peak_mib\nml,a,1.536\n", "fraction or thousands"),
        ("namespace,pod,memory_percent\nml,a,50\n", "namespace,pod,peak_mib"),
        ("namespace,pod,peak_mib" + ",c" * 30_000, "limit of 1,000 columns"),
    ],
    ids=["gigabytes", "point", "percent", "wide"],
)
def test_peaks_that_could_be_misread_are_refused(text, said, tmp_path):
    (path := tmp_path / "peaks.csv").write_text(text)
    result = run("simulate", ROOT / "examples/whole-cards.yaml", "--usage", path)
    assert (result.exit_code, said in result.stderr) == (2, True)


def test_a_total_is_not_a_node(tmp_path):
    text = "Our nodes\nsn,cpu_milli,memory_mib,gpu,model\na,1000,1000,4,T4\nTotal,1000,1000,4,\n"
    (path := tmp_path / "nodes.csv").write_text(text)
    assert simulate(path)["summary"]["gpus"] == 4


def test_a_deep_pod_with_a_null_is_read(tmp_path):
    spec = json.dumps({"x": "DEEP", "nodeSelector": {"a": None}, "containers": [{"name": "a"}]})
    spec = spec.replace('"DEEP"', "[" * 600 + "]" * 600)
    (path := tmp_path / "pod.json").write_text(
        f'{{"kind": "Pod", "metadata": {{"name": "a"}}, "spec": {spec}}}'
    )
    assert simulate(path)["summary"]["pending"] == 1


def test_a_node_may_have_the_largest_quantity():
    huge = node({"ephemeral-storage": str(2**63 - 1), GPU: 1})
    assert simulate(objects=[huge])["summary"]["gpus"] == 1
