"""The frozen sample of what groups, queues, pools and repacks store."""

from pathlib import Path

import yaml

from gpuctl.objects import repack_lease
from gpuctl.objects.gpuqueues import CARD, Quota, parse_gpuqueue, read_history
from gpuctl.objects.groups import marked_as
from gpuctl.objects.lost_pods import StoredCopy
from gpuctl.objects.meta import Loose, typed
from gpuctl.objects.pods import Pod
from gpuctl.objects.rooms import Room, digest, read_room
from gpuctl.objects.ties import node_mark, own_marks
from gpuctl.scheduling.reservations import Owner
from gpuctl.scheduling.state import ClusterState


def test_each_object_opens_whole():
    queue, pod, node, lease = yaml.safe_load_all(
        Path(__file__).with_name("sharing-1.yaml").read_text()
    )
    parsed = parse_gpuqueue(typed(queue, Loose, ""))
    assert (parsed.namespaces, parsed.min_runtime_s) == (("research", "research-dev"), 300)
    assert parsed.quotas == (Quota("H100", 16 * CARD, 32 * CARD), Quota("", CARD // 2))
    assert marked_as(typed(pod, Pod, "")) == "started"
    marks = node["metadata"]["annotations"]
    assert (node_mark(marks), len(own_marks(marks))) == (None, 2)
    lease = typed(lease, Loose, "")
    assert repack_lease.read(lease, repack_lease.ORDER, repack_lease.Order).moves[0].cards == (
        "GPU-b",
    )
    assert repack_lease.read(lease, repack_lease.PROGRESS, repack_lease.Progress).done
    assert repack_lease.read(lease, repack_lease.EVICTIONS, list[float]) == [1767323045]


def test_what_an_eviction_leaves_for_a_successor_opens_whole():
    pod, lease = yaml.safe_load_all(Path(__file__).with_name("evictions-1.yaml").read_text())
    known = ClusterState().set_pod(typed(pod, Pod, ""))
    assert (known.reclaim_by_s, known.untracked) == (1767323045, True)
    failed = repack_lease.read(typed(lease, Loose, ""), repack_lease.FAILED, list[Owner])
    assert failed == [("ml", "web")]


def test_a_queues_past_and_the_marks_of_lent_cards_open_whole():
    queue, pod = yaml.safe_load_all(Path(__file__).with_name("fair-shares-1.yaml").read_text())
    parsed = parse_gpuqueue(queue := typed(queue, Loose, ""))
    assert (parsed.parent, parsed.weight, parsed.reclaims_share) == ("science", 3, True)
    assert (parsed.users.limit, parsed.idle.after_s) == (2 * CARD, 3600)
    assert [(each.below, each.mean / CARD, each.amount / CARD) for each in read_history(queue)] == [
        ((), 1.5, 2),
        (("@ann",), 0.25, 0),
        (("no queue",), 3, 1),
    ]
    known = ClusterState().set_pod(typed(pod, Pod, ""))
    assert (known.is_lodger, known.behind) == (True, "77aa01c2")


def test_the_stored_copy_of_a_lost_pod_opens_whole():
    raw = yaml.safe_load(Path(__file__).with_name("lost-pod-1.yaml").read_text())
    stored = typed(raw, StoredCopy, "")
    assert stored.lost == ("ml", "notebook", "0b6f3c1e")
    assert stored.lost.config_map == raw["metadata"]["name"]
    assert stored.pod["spec"] == {"containers": [{"name": "main"}]}


def test_the_room_that_was_made_or_kept_for_a_pod_opens_whole():
    raws = yaml.safe_load_all(Path(__file__).with_name("rooms-1.yaml").read_text())
    made, kept = (typed(raw, Pod, "") for raw in raws)
    terms = {"is_firm": True, "gave_way": (digest("hub", "ann"),)}
    assert read_room(made) == Room("0b6f3c1e", 1767323045, 1767323255, ("a", "b"), **terms)
    assert read_room(kept) == Room("77aa01c2", 1767323045, 1767337445, is_kept=True)
    kept.metadata.uid = "a copy's"
    assert read_room(kept) is None
