import codecs
import gzip
import json

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from gpuctl.files import encoding
from tests.running import EXAMPLE, ROOT, as_stdin, run, simulate, states
from tests.testbed.specs import pod

ITEMS = json.loads(EXAMPLE.read_text())["items"]
LIST = json.dumps({"apiVersion": "v1", "items": ITEMS, "kind": "List"}, indent=2)
YAML = yaml.safe_dump(json.loads(LIST))
NODES_CSV = "sn,cpu_milli,memory_mib,gpu,model\nn1,64000,262144,2,T4\n"
PODS_CSV = (
    "name,cpu_milli,memory_mib,num_gpu,gpu_milli,gpu_spec,creation_time,deletion_time\n"
    "a,1000,1024,1,460,,0,100\nb,1000,1024,2,1000,T4|A10,10,60\nc,1000,1024,0,0,,20,30\n"
)


def raw_list(kind):
    own = [item for item in ITEMS if item["kind"] == kind]
    bare = [{k: v for k, v in item.items() if k not in ("kind", "apiVersion")} for item in own]
    return json.dumps({"kind": f"{kind}List", "apiVersion": own[0]["apiVersion"], "items": bare})


FORMS = {
    "yaml": YAML,
    "raw lists": "".join(map(raw_list, ("Pod", "Node", "GpuNode"))),
    "array": json.dumps(ITEMS),
    "json lines": "\n".join(map(json.dumps, ITEMS)) + "\n\n",
    "concatenated": "".join(json.dumps(item, indent=1) for item in ITEMS),
    "documents": "---\n# nothing\n---\n"
    + "---\n\n---\n".join(map(yaml.safe_dump, ITEMS))
    + "---\n",
    "json documents": "\n---\n".join(map(json.dumps, ITEMS)),
    "last commas": LIST.replace("\n  ]", ",\n  ]"),
    "single quotes": repr(json.loads(LIST)),
    "a comment": LIST.replace("\n", "\n# from prod\n", 1),
    "bom": codecs.BOM_UTF8 + LIST.encode(),
    "powershell": LIST.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without a mark": YAML.encode("utf-16-be"),
    "crlf": YAML.replace("\n", "\r\n"),
    "gzip": gzip.compress(YAML.encode("utf-16")),
    "reversed": as_stdin(reversed(ITEMS)),
    "twice": LIST + LIST,
    "other kinds": LIST + '{"kind": "Service", "metadata": {"name": "s"}, "spec": {"ports": [1]}}',
}


@pytest.fixture(scope="module")
def clean():
    return simulate(EXAMPLE)


def saved(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_report(form, clean, tmp_path):
    assert simulate(saved(tmp_path / "misleading.csv", FORMS[form])) == clean


def test_a_folder_and_standard_input(clean, tmp_path):
    (tmp_path / "deeper").mkdir()
    for number, item in enumerate(ITEMS[1:]):
        saved(tmp_path / ("deeper" * (number % 2)) / f"{number}.txt", json.dumps(item))
    assert simulate(tmp_path, objects=ITEMS[:1]) == clean


def test_the_newer_copy_of_an_object_wins_in_either_order():
    old, new = pod("p"), pod("p") | {"status": {"phase": "Succeeded"}}
    old["metadata"]["resourceVersion"], new["metadata"]["resourceVersion"] = "99", "100"
    assert simulate(objects=[old, new])["pods"] == simulate(objects=[new, old])["pods"] == []


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))
DEPLOYMENT = (
    "kind: Deployment\napiVersion: apps/v1\nmetadata: {name: d}\nspec: {replicas: 999999999}"
)


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ("", "is empty"),
        ("\n# nothing\n---\n", "holds no objects"),
        (LIST[:4000], "line 1"),
        (LIST[:-2], "cut off"),
        (YAML[: YAML.index("- apiVersion", 3000)], "cut off"),
        (gzip.compress(LIST.encode(), mtime=0)[:500], "cut off"),
        ("NAME    READY   STATUS\nweb-0   1/1     Running\n", "add `-o json`"),
        ('error: the server doesn\'t have a resource type "gpunodes"', "kubectl wrote"),
        ("[" * 100_000, "cut off"),
        ('{"kind": "Service"}\n\n{"kind": "Pod" "spec": {}}', "line 3, column 1"),
        ('{"kind": "Service"}\n\n{"a":\n1}\n{"b": 1}', "line 3: the object has no kind"),
        ("a: " + "[" * 200 + "]" * 200, "limit of 100 levels"),
        (BOMB, "aliases expand"),
        (DEPLOYMENT, "limit of 100,000"),
        ("just some words", "not a Kubernetes object"),
        (
            '{"kind": "Node", "metadata": {"name": "n"}, "status": {"capacity": {"cpu": "lots"}}}',
            "lots",
        ),
        ("kind: Pod\nmetadata: {name: a}\nkind: Pod\n", "line 3"),
        (b"\x89PNG\r\n\x1a\n\x00\x00", "UTF-8"),
        ("sn,cpu_milli,gpu,model\nn,1,1,T4\n", "memory_mib is missing"),
        (NODES_CSV + "n2,many,1,1,T4\n", "line 3: cpu_milli is 'many'"),
        (NODES_CSV + "n2,64.000,1,1,T4\n", "fraction or thousands"),
        ('{"kind": "pod", "metadata": {"name": "p"}}', "write Pod"),
        (PODS_CSV + "d,1000,10", "line 5"),
    ],
    ids=lambda value: repr(value)[:24],
)
def test_bad_input_exits_2_naming_the_file_and_the_fix(content, said, tmp_path):
    result = run("simulate", saved(tmp_path / "dump", content))
    assert (result.exit_code, result.stdout) == (2, "")
    assert str(tmp_path / "dump") in result.stderr and said in result.stderr
    assert result.stderr.count("\n") == 1


@pytest.mark.parametrize("codec", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize(
    "text", ["type,hourly\na,€2.5\n", "sn;gpu\nKöln;1\n", '{"a": "charset=cp1252", "b": "é"}']
)
def test_short_text_is_read_in_the_encoding_that_it_has(text, codec, tmp_path):
    assert encoding.read_utf8(str(saved(tmp_path / "f", text.encode(codec)))).decode() == text


def test_size_is_limited_after_unpacking(tmp_path, monkeypatch):
    monkeypatch.setattr(encoding, "MAX_BYTES", 2**20)
    result = run("simulate", saved(tmp_path / "dump", gzip.compress(b" " * 2**21)))
    assert (result.exit_code, "limit" in result.stderr) == (2, True)


def test_one_malformed_pod_does_not_stop_the_rest():
    broken = pod("broken") | {"spec": {"containers": "main"}}
    report = simulate("--nodes", "4xt4", objects=[broken, pod("bytes", memory=8), pod("good")])
    assert states(report) == {"broken": "invalid", "bytes": "invalid", "good": "placed"}
    assert "spec.containers" in report["pods"][0]["reason"]


@pytest.mark.parametrize(
    "resave",
    [
        lambda csv: csv.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda csv: "sep=;\n" + csv.replace(",", ";"),
        lambda csv: csv.replace(",", "\t").encode("utf-16"),
        lambda csv: "".join('"' + row.replace(",", '","') + '"\n' for row in csv.splitlines()),
        lambda csv: (
            csv.replace("\n", ",,\r").replace("460", "460.0").replace("64000", "6.4E+04") + ",,,\r"
        ),
        lambda csv: csv.replace("name,", "Name, ").replace("262144", '"262,144"'),
    ],
)
def test_a_trace_reads_as_spreadsheets_save_it(resave, tmp_path):
    plain = simulate(saved(tmp_path / "n", NODES_CSV), saved(tmp_path / "p", PODS_CSV))
    assert states(plain) == {"a": "placed", "b": "pending", "c": "placed"}
    assert plain["pods"][0]["devices"][0]["compute"] == 46
    assert (
        simulate(saved(tmp_path / "p", resave(PODS_CSV)), saved(tmp_path / "n", resave(NODES_CSV)))
        == plain
    )


def test_a_replay_makes_pods_wait_for_departures(tmp_path):
    report = simulate(saved(tmp_path / "n", NODES_CSV), saved(tmp_path / "p", PODS_CSV), "--replay")
    assert [p["waitedSeconds"] for p in report["pods"]] == [0, 90, 0]
    assert (report["replay"]["spanSeconds"], report["replay"]["meanGpusUsed"]) == (150, 0.97)


SAMPLES = [path.read_bytes() for path in sorted(ROOT.glob("tests/dumps/*-*.*"))] + [
    LIST.encode(),
    NODES_CSV.encode(),
    PODS_CSV.encode(),
]
ODD_VALUES = [
    None,
    True,
    -1,
    0,
    1e300,
    10**30,
    "",
    "-5",
    "1e999",
    "0.5",
    "9" * 30,
    "999999",
    "\ud800",
    [],
    {},
    [None],
    {"a": None},
    "x:y,z;",
]


@settings(max_examples=250)
@given(
    st.sampled_from(SAMPLES),
    st.lists(
        st.tuples(st.integers(0, 10**6), st.integers(0, 40), st.binary(max_size=3)), max_size=4
    ),
)
def test_mangled_bytes_never_give_a_traceback(sample, edits):
    for position, length, replacement in edits:
        position = position * 7919 % len(sample)
        sample = sample[:position] + replacement + sample[position + length :] or b" "
    assert run("simulate", "-", stdin=sample).exit_code in (0, 2)


def places_in(value):
    keys = (
        value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    )
    for key in keys:
        yield value, key
        yield from places_in(value[key])


PARSED = [json.dumps(yaml.load(sample, yaml.SafeLoader), default=str) for sample in SAMPLES[:-2]]


@settings(max_examples=400)
@given(
    st.sampled_from(PARSED),
    st.randoms(use_true_random=False),
    st.sampled_from(["table", "html", "json"]),
)
def test_mangled_values_never_give_a_traceback(sample, random, form):
    parsed = json.loads(sample)
    for container, key in random.sample(list(places_in(parsed["items"])), 3):
        container[key] = random.choice(ODD_VALUES)
    assert run("simulate", "-", "--repack", "-o", form, stdin=json.dumps(parsed)).exit_code in (
        0,
        2,
    )
