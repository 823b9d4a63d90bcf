"""What releases have stored. The samples beside this file never change; add new ones."""

import json
from pathlib import Path

import msgspec
import pytest
import yaml

from gpuctl.agent.deviceplugin.checkpoint import UnknownCheckpoint, read_checkpoint
from gpuctl.agent.deviceplugin.stamp import read_stamp
from gpuctl.agent.devices.mig_instances import Slices
from gpuctl.agent.dra.specs import ClaimSpecs, device_id
from gpuctl.agent.gpu.cards import Cards
from gpuctl.agent.gpu.health import Health
from gpuctl.config.driver import DriverSettings
from gpuctl.objects import resource_claims
from gpuctl.objects.cordons import Cordons, kept_cordons, read_cordons
from gpuctl.objects.gpunodes import FatalFault, fatal_faults
from gpuctl.objects.gpupods import CARD_FAULT, Eviction, parse_gpupod
from gpuctl.objects.meta import Loose, typed
from gpuctl.objects.pods import Pod
from tests.running import cards, run, simulate

HERE = Path(__file__).parent
FAULT_TIME = "2026-01-02T03:04:05.000006Z"


def test_the_record_the_gpunode_and_the_gpupod():
    report = simulate(HERE / "objects-1.yaml")
    assert report["warnings"] == []
    assert (
        report["pods"][0]["devices"][0].items()
        >= {
            "uuid": "GPU-a",
            "memoryMiB": 9728,
            "compute": 14,
            "mig": {"profile": "1g.10gb", "start": 6, "size": 1},
            "measuredMemoryMiB": 900,
            "utilization": 7,
        }.items()
    )
    assert (
        cards(report)[1].items()
        >= {
            "healthy": False,
            "disabled": True,
            "fault": "fan",
            "foreignMemoryMiB": 128,
            "enforcement": "cgroup",
        }.items()
    )
    assert run("audit", "--from", HERE / "objects-1.yaml").exit_code == 0


def test_a_pods_claim_and_its_cdi_spec():
    report = simulate(HERE / "dra-1.yaml")
    assert report["warnings"] == []
    assert {pod["name"]: pod["code"] for pod in report["pods"]} == {
        "p": None,
        "no-claim": "hand-off",
    }
    _, _, pod, claim, *_ = yaml.safe_load_all((HERE / "dra-1.yaml").read_text())
    pod, claim = typed(pod, Pod, ""), typed(claim, resource_claims.ResourceClaim, "")
    resource_claims.check_references(pod, ["main"])
    assert resource_claims.claim_name(pod) == claim.metadata.name
    assert claim.was_made_for(pod) and claim.is_reserved_for(pod) and claim.has_results
    # A kubelet keeps the device's name for as long as the pod lives.
    assert (ClaimSpecs(HERE).pod_uids(), device_id("u", "main")) == (
        ["u"],
        "gpuctl.io/claim=u-main",
    )


def test_cordons_fatal_faults_and_a_request_to_evict():
    documents = yaml.safe_load_all((HERE / "cordons-1.yaml").read_text())
    node, gpunode, gpupod = (typed(each, Loose, "") for each in documents)
    cleared = {"GPU-a": "2026-01-01T00:00:00.000000Z"}
    assert kept_cordons(node) == Cordons(cards={"GPU-b": "fan"})
    assert read_cordons(gpunode) == Cordons("upgrade", {"GPU-b": "fan"}, cleared)
    assert fatal_faults(gpunode) == {"GPU-a": FatalFault("Xid 79", FAULT_TIME)}
    assert parse_gpupod(gpupod).eviction == Eviction(CARD_FAULT, "Xid 79")
    assert Health(HERE / "faults-2.json", 60, ()).fatal_since == {"GPU-a": FAULT_TIME}


def test_the_settings():
    stored = yaml.safe_load((path := HERE / "settings-1.yaml").read_text())
    assert yaml.safe_load(run("dump-config", "--config", path).stdout).items() >= stored.items()


def test_the_agents_files():
    assert len(Slices(HERE / "slices-1.json", None, None, None, None)) == 1
    assert [Health(HERE / "faults-1.json", 60, ()).fault(uuid) for uuid in ("GPU-a", "GPU-b")] == [
        "Xid 79",
        "Xid 94",
    ]


def test_the_saved_cards(tmp_path):
    stored = json.loads((HERE / "cards-1.json").read_text())
    (tmp_path / "cards.json").write_text(json.dumps(stored))
    opened = Cards(DriverSettings(state_dir=str(tmp_path), emulate="2xa100-mig"), None, None)
    read = json.loads(
        msgspec.json.encode({"cards": [*opened.known.values()], "links": opened.links})
    )
    assert read["links"] == stored["links"]
    for now, then in zip(read["cards"], stored["cards"], strict=True):
        assert now.items() >= then.items()


@pytest.mark.parametrize("shape", ["current", "unknown"])
def test_the_stamp_in_the_kubelets_checkpoint(shape, tmp_path):
    stored = json.loads((HERE / "checkpoint-1.json").read_text())
    if shape == "unknown":
        stored = {"Entries": []}
    assert read_checkpoint(tmp_path) == {}
    (tmp_path / "device-plugins").mkdir()
    (tmp_path / "device-plugins/kubelet_internal_checkpoint").write_text(json.dumps(stored))
    if shape == "unknown":
        with pytest.raises(UnknownCheckpoint):
            read_checkpoint(tmp_path)
        return
    entry = read_checkpoint(tmp_path)["u", "main"]
    assert (entry.ids, read_stamp(("u", "main"), entry).devices[0].mig_uuid) == (
        {"slot-3"},
        "MIG-1",
    )
    assert "another container" in read_stamp(("u", "other"), entry).refusal


def test_settings_that_name_a_retired_one_still_open(tmp_path):
    (path := tmp_path / "gpuctl.yaml").write_text("planAhead: false\nholdSeconds: 7\n")
    assert yaml.safe_load(run("dump-config", "--config", path).stdout)["holdSeconds"] == 7
