"""One size for each workload, and patches that Kubernetes' own tools accept."""

import json
import shlex
import subprocess

import pytest
import yaml

from tests import fleets
from tests.inputs.written import GPU, made, node, pod
from tests.running import plan
from tests.simulator.test_questions import bound, cluster
from tests.testbed import tools

T4 = {f"{GPU}.product": "Tesla-T4"}


def replica(name, host, **more):
    app, revision, _ = name.rsplit("-", 2)
    written = pod(name, {GPU: 1}, labels={"pod-template-hash": revision}, nodeName=host, **more)
    return fleets.owned(written, name=f"{app}-{revision}")


CLUSTER = [
    *(node({GPU: 1}, T4, name=f"n{n}") for n in range(4)),
    replica("embed-7d9f8-aaaaa", "n0"),
    replica("embed-7d9f8-bbbbb", "n1"),
    replica("embed-large-5c6b4-ccccc", "n2"),
    replica("silent-5c6b4-ddddd", "n3"),
]


@pytest.fixture
def peaks(tmp_path):
    def write(**by_pod):
        rows = (f"default,{name.replace('_', '-')},{mib}\n" for name, mib in by_pod.items())
        (path := tmp_path / "peaks.csv").write_text("namespace,pod,peak_mib\n" + "".join(rows))
        return "--usage", path

    return write


def test_replicas_and_replaced_pods_give_one_size(peaks):
    flags = peaks(embed_7d9f8_aaaaa=2000, embed_64bf2_zzzzz=3000, embed_large_99999_zzzzz=5000)
    found = plan(*flags, "--headroom", 10, objects=CLUSTER)["plan"]
    keys = "workload", "memoryMiB", "replicas", "measuredPods", "replacedPods"
    assert [tuple(map(each.get, keys)) for each in found["resize"]] == [
        ("default/Deployment/embed", 3300, 2, 1, 1),
        ("default/Deployment/embed-large", 5500, 1, 0, 1),
    ]
    assert [(each["hourly"], each["podsDisrupted"]) for each in found["steps"]] == [
        (4, 0),
        (4, 0),
        (2, 3),
    ]


def test_a_workload_that_must_not_be_disturbed_is_only_told_its_size(peaks):
    objects = json.loads(json.dumps(CLUSTER))
    objects[5]["metadata"]["annotations"] = {"karpenter.sh/do-not-disrupt": "true"}
    found = plan(*peaks(embed_7d9f8_aaaaa=2000), objects=objects)["plan"]
    assert (found["resize"], found["remove"]) == ([], [])
    assert [(each["memoryMiB"], each["code"]) for each in found["heldBack"]] == [
        (2400, "do-not-disrupt")
    ]


def test_a_pod_that_fills_its_card_is_not_sent_to_a_smaller_one(peaks, tmp_path):
    large = node({GPU: 1}, {f"{GPU}.product": "NVIDIA-H100-80GB-HBM3"}, name="large")
    objects = [CLUSTER[0], large, replica("llm-7d9f8-aaaaa", "large")]
    (path := tmp_path / "prices.csv").write_text("type,hourly\n1xT4,1\n1xH100,9\n")
    assert plan("--prices", path, objects=objects)["plan"]["remove"] == ["n0"]
    flags = "--prices", path, "--allow", "model"
    assert plan(*flags, objects=objects)["plan"]["remove"] == ["large"]
    measured = plan(*flags, *peaks(llm_7d9f8_aaaaa=75000), objects=objects)
    assert measured["plan"]["remove"] == ["n0"]


def test_kubectl_and_kustomize_accept_the_patches(peaks, tmp_path):
    if reason := tools.why_no_control_plane():
        pytest.skip(reason)
    objects, folder = json.loads(json.dumps(CLUSTER)), tmp_path / "patches"
    resources = {"limits": {GPU: 1}, "requests": {GPU: 1, "cpu": "1"}}
    for each in objects[4:6]:
        each["spec"]["containers"][0]["resources"] = resources
    found = plan(*peaks(embed_7d9f8_aaaaa=2000), "--patches", folder, objects=objects)["plan"]
    (patch,) = folder.iterdir()
    assert patch.name == found["resize"][0]["patch"]

    containers = [{"name": "main", "image": "app", "resources": resources}, {"name": "proxy"}]
    spec = {"template": {"spec": {"containers": containers}}}
    (folder / "app.yaml").write_text(
        yaml.safe_dump(
            made("apps/v1", "Deployment", "embed", spec, metadata={"namespace": "default"})
        )
    )
    settings = {"resources": ["app.yaml"], "patches": [{"path": patch.name}]}
    (folder / "kustomization.yaml").write_text(yaml.safe_dump(settings))
    by_patch = "patch", "--local", "-f", "app.yaml", "--patch-file", patch.name, "-o", "yaml"
    for arguments in (by_patch, ("kustomize", ".")):
        text = subprocess.check_output([tools.fetch() / "bin/kubectl", *arguments], cwd=folder)
        patched = yaml.safe_load(text)["spec"]["template"]["spec"]
        assert patched["schedulerName"] == "gpuctl"
        assert patched["containers"][0]["resources"] == {
            "limits": {"gpuctl.io/gpu": "1", "gpuctl.io/memory": "2400Mi"},
            "requests": {"cpu": "1"},
        }
        assert [each["name"] for each in patched["containers"]] == ["main", "proxy"]


def test_the_commands_adopt_a_node_before_the_patch_and_remove_the_others_last(peaks):
    objects = [*CLUSTER[:2], *CLUSTER[4:6]]
    found = plan(*peaks(embed_7d9f8_aaaaa=2000), "--no-further", objects=objects)["plan"]
    (action,), (adopted,) = found["actions"], found["adopt"]
    assert (action["hourlySaving"], action["risk"], action["owners"]) == (1, "high", ["default"])
    script = "\n".join(action["commands"])
    steps = f"adopt --probe -- {adopted}", "rollout status", f"delete node/{found['remove'][0]}"
    assert list(map(script.index, steps)) == sorted(map(script.index, steps))
    assert script.index("kubectl patch deployment/embed") < script.index("rollout status")


def test_a_workload_that_an_operator_writes_gets_no_patch(peaks, tmp_path):
    objects = json.loads(json.dumps([*CLUSTER[:2], *CLUSTER[4:6]]))
    for each in objects[2:]:
        each["metadata"]["labels"]["serving.kserve.io/inferenceservice"] = "iris"
    flags = *peaks(embed_7d9f8_aaaaa=2000), "--no-further", "--patches", tmp_path / "patches"
    found = plan(*flags, objects=objects)["plan"]
    assert found["resize"][0]["setIn"] == "the InferenceService iris"
    assert list((tmp_path / "patches").iterdir()) == []
    assert "kubectl patch" not in "\n".join(found["actions"][0]["commands"])


def test_a_name_stays_one_word_in_a_command():
    name = "n; touch $(x) 'y'"
    (action,) = plan(objects=[node({GPU: 1}, T4, name=name)])["plan"]["actions"]
    assert shlex.split(action["commands"][0]) == ["kubectl", "cordon", f"node/{name}"]


def test_a_workload_that_asks_by_claim_gets_no_patch_that_would_add_limits(peaks):
    objects = [*cluster(a=(1,), b=(1,)), bound("embed-a", "a", 0), bound("embed-b", "b", 0)]
    for each in objects[4:]:
        each["metadata"]["ownerReferences"][0]["name"] = "embed"
        each["metadata"]["annotations"]["gpuctl.io/claims"] = "gpu"
        each["spec"]["resourceClaims"] = [{"name": "gpu", "resourceClaimTemplateName": "whole"}]
        each["spec"]["containers"][0]["resources"]["claims"] = [{"name": "gpu"}]
    found = plan(*peaks(embed_a=2000, embed_b=2000), "--no-further", objects=objects)["plan"]
    assert found["resize"][0]["setIn"] == "the manifest of the ReplicaSet embed"
    assert "kubectl patch" not in "\n".join(found["actions"][0]["commands"])
