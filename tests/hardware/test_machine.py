import json
import textwrap

import pytest

from gpuctl.errors import InputError
from gpuctl.hardware.machine import load_machine
from gpuctl.hardware.presets import PRESETS

PASTE = (
    "\t\x1b[4mGPU0\tGPU1\tGPU2\tNIC0\tCPU Affinity\tNUMA Affinity\tGPU NUMA ID\x1b[0m\n"
    "GPU0\t X \tNV4\tSYS\tPXB\t16-31\t1\t\tN/A\n"
    "GPU1\tNV4\t X \tSYS\tPXB\t16-31\t1\t\tN/A\n"
    "GPU2\tSYS\tSYS\t X \tSYS\t0-15\t0\t\tN/A\n"
    "NIC0\tPXB\tPXB\tSYS\t X \n"
    "\nLegend:\n\n  X    = Self\n  NV#  = NVLinks: a set\n\nNIC Legend:\n\n  NIC0: mlx5_0\n"
)
LINKS = (("X", "NV4", "SYS"), ("NV4", "X", "SYS"), ("SYS", "SYS", "X"))
BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))
NESTED = "topology: |\n" + textwrap.indent(PASTE, "  ")


@pytest.fixture
def load(tmp_path):
    def load(text, encoding="utf-8"):
        (tmp_path / "box.yaml").write_bytes(text.encode(encoding))
        return load_machine(str(tmp_path / "box.yaml"))

    return load


@pytest.mark.parametrize("preset", PRESETS)
def test_uuids_are_stable_and_distinct(preset):
    one, again, other = (load_machine(preset).node(name) for name in ("a", "a", "b"))
    assert one == again
    assert len({card.uuid for card in one.cards + other.cards}) == 2 * len(one.cards)
    assert all(card.memory_mib > 0 and not card.inferred for card in one.cards)


def test_uuids_never_change_between_releases():
    assert (
        load_machine("4xt4").node("node-1").cards[0].uuid
        == "GPU-fe0f0f18-041a-5694-9b61-6b7452e6aca8"
    )


def test_each_card_of_a_dgx1_has_six_links_to_four_peers():
    for row in load_machine("dgx1-v100").links:
        assert sorted(link for link in row if "NV" in link) == ["NV1", "NV1", "NV2", "NV2"]


@pytest.mark.parametrize(
    "text",
    [
        pytest.param("model: A40\n" + NESTED, id="nested with tabs"),
        pytest.param(NESTED + "model: A40\n", id="settings after it"),
        pytest.param("model: A40\ntopology: |\n" + PASTE, id="not indented"),
        pytest.param("model: A40\nme@box:~$ nvidia-smi topo -m\n" + PASTE, id="with the prompt"),
        pytest.param("model: A40\n```\n" + PASTE + "```\n", id="fenced"),
        pytest.param(("model: A40\n" + NESTED).expandtabs(), id="spaces"),
        pytest.param(("model: A40\n" + NESTED).replace("\n", "\r\n"), id="CRLF"),
        pytest.param("model: A40\n" + NESTED.replace("\x1b", ""), id="escape lost"),
        pytest.param("model: A40\n" + NESTED.replace("\t", "\xa0"), id="from a web page"),
        pytest.param(json.dumps({"model": "A40", "topology": PASTE}, indent=1), id="JSON"),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_pasted_matrix_is_read(load, text, encoding):
    machine = load(text, encoding)
    assert machine.links == LINKS
    assert [(c.model, c.numa_node) for c in machine.cards] == [("NVIDIA A40", n) for n in (1, 1, 0)]


def test_a_bare_paste_leaves_the_model_open(load):
    assert {(c.model, c.memory_mib, c.inferred) for c in load(PASTE).cards} == {("", 0, True)}


def test_old_output_has_numa_nodes_only_as_cpu_lists(load):
    machine = load("GPU0 GPU1 mlx5_0 CPU Affinity\nGPU0 X SOC PIX 10-19\nGPU1 SOC X SOC 0-9,20\n")
    assert (machine.links[0], [card.numa_node for card in machine.cards]) == (("X", "SYS"), [1, 0])


def test_links_that_differ_by_direction_count_as_the_weaker(load):
    links = load("GPU0 GPU1 GPU2\nGPU0 X NV2 NV1\nGPU1 NV12 X PIX\nGPU2 PHB NODE X").links
    assert links == (("X", "NV2", "PHB"), ("NV2", "X", "NODE"), ("PHB", "NODE", "X"))


def test_mixed_cards(load):
    node = load(
        "cpus: 64\nhostMemoryGiB: 256\nlabels: {pool: a}\ncards:\n"
        "- {model: T4, count: 2}\n- {model: A30, mig: true}\n- {model: Own, memoryMiB: 12000}\n"
    ).node("n")
    assert [(c.index, c.model, c.memory_mib, bool(c.mig)) for c in node.cards] == [
        (0, "Tesla T4", 14972, False),
        (1, "Tesla T4", 14972, False),
        (2, "NVIDIA A30", 24164, True),
        (3, "Own", 12000, False),
    ]
    assert (node.cpu_milli, node.memory_bytes, node.labels["pool"]) == (64000, 2**38, "a")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "describes no card"),
        ("hello", "write settings such as"),
        ("model: [", "not valid YAML"),
        ("model: T4\ncount: 1\ncount: 2", "line 3: count is given twice"),
        pytest.param(BOMB, "aliases expand", id="alias bomb"),
        pytest.param("#" * 2**21, "limit of 1 MiB", id="too large"),
        ("cards: [{model: T4, count: 64}, {model: T4}]", "limit of 64 cards"),
        ("model: T4\ncount: 1\ntaints: [gpu=true]", "KEY=VALUE:EFFECT"),
        ("model: T4\ncont: 4", "unknown field `cont`"),
        ("model: T4\ncount: 0", r"\$.count"),
        ("model: A100\ncount: 1", "could be NVIDIA A100-SXM4-40GB or"),
        ("model: Z9\ncount: 1", "'Z9' is not known.*memoryMiB"),
        ("model: T4\ncount: 1\nmig: true", "no MIG profiles"),
        ("model: T4\ncount: 4\n" + PASTE, "topology has 3 cards but the file describes 4"),
        (PASTE.replace("NV4", "FAST", 1), "row GPU0, column GPU1: 'FAST'"),
        (PASTE.split("GPU2\tSYS")[0], "but rows GPU0 GPU1;"),
        (PASTE + PASTE, "2 header lines"),
        ("GPU0 GPU1\nGPU0 X\nGPU1 SYS X", "row GPU0 has 1 link for 2"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(load, text, message):
    with pytest.raises(InputError, match=f"box.yaml.*{message}"):
        load(text)


def test_taints_are_written_as_in_a_node_or_as_for_kubectl(load):
    node = load(
        "model: T4\ncount: 1\nlabels: {gpu: true}\ntaints:\n- nvidia.com/gpu:NoSchedule\n"
        "- team=ml:NoExecute\n- {key: spot, value: true, effect: NoSchedule}\n"
    ).node("n")
    assert node.labels["gpu"] == "true"
    assert [(each.key, each.value, each.effect) for each in node.taints] == [
        ("nvidia.com/gpu", "", "NoSchedule"),
        ("team", "ml", "NoExecute"),
        ("spot", "true", "NoSchedule"),
    ]


def test_an_endless_file_is_refused():
    with pytest.raises(InputError, match="limit of 1 MiB"):
        load_machine("/dev/zero")


def test_an_unknown_name_lists_the_presets():
    with pytest.raises(InputError, match=r"'8xh10' is neither.*8xh100"):
        load_machine("8xh10")
