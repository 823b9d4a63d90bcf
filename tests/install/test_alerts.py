"""The shipped alerts, under promtool: each fires for its own fault, and for no other."""

import json
import shutil
import subprocess

import pytest
import yaml

from tests.running import ROOT
from tests.testbed import tools

RULES = ROOT / "examples/alerts.yaml"
MINUTES = 90
QUEUE, POD = 'queue="red"', 'namespace="red",pod="p"'
HEALTHY = {
    "gpuctl_active": "1",
    "gpuctl_overbooked_cards": "0",
    f"gpuctl_guarantee_wait_seconds{{{QUEUE}}}": "599",
    f'gpuctl_queue_cards{{{QUEUE},kind="used"}}': "4",
    f'gpuctl_queue_cards{{{QUEUE},kind="limit"}}': "4",
    "gpuctl_unused_rooms_total": "3",
    'gpuctl_groups{namespace="red",state="broken"}': "0",
    'gpuctl_groups{namespace="red",state="waiting"}': "5",
    "gpuctl_unsettled_pods": "0",
    'gpuctl_card_healthy{node="a",gpu="0"}': "1",
    'gpuctl_nodes{ready="false"}': "0",
    "gpuctl_heartbeats_stalled": "0",
    "gpuctl_controller_leading": "1",
    f"gpuctl_container_used_memory_bytes{{{POD}}}": "9",
    f"gpuctl_container_booked_memory_bytes{{{POD}}}": "9",
    "gpuctl_certificate_expiry_timestamp_seconds": str(8 * 86400),
    'gpuctl_pending_pods{namespace="red",reason="gated"}': "7",
    f'gpuctl_card_seconds_total{{namespace="red",{QUEUE}}}': "0+9000",
}
FAULTS = [
    ("GpuctlNoActiveReplica", "gpuctl_active", "0"),
    ("GpuctlCardOverbooked", "gpuctl_overbooked_cards", "1"),
    ("GpuctlGuaranteeNotMet", f"gpuctl_guarantee_wait_seconds{{{QUEUE}}}", "601"),
    ("GpuctlQueueOverLimit", f'gpuctl_queue_cards{{{QUEUE},kind="used"}}', "4.5"),
    ("GpuctlEvictedInVain", "gpuctl_unused_rooms_total", "0+1"),
    ("GpuctlGroupBroken", 'gpuctl_groups{namespace="red",state="broken"}', "1"),
    ("GpuctlNodeBlocked", "gpuctl_unsettled_pods", "1"),
    ("GpuctlCardUnhealthy", 'gpuctl_card_healthy{node="a",gpu="0"}', "0"),
    ("GpuctlAgentSilent", 'gpuctl_nodes{ready="false"}', "1"),
    ("GpuctlAgentSilent", "gpuctl_heartbeats_stalled", "1"),
    ("GpuctlNoController", "gpuctl_controller_leading", "0"),
    ("GpuctlMemoryOveruse", f"gpuctl_container_used_memory_bytes{{{POD}}}", "10"),
    ("GpuctlCertificateExpiring", "gpuctl_certificate_expiry_timestamp_seconds", "86400"),
    ("GpuctlPodsPending", 'gpuctl_pending_pods{namespace="red",reason="gpu-memory"}', "1"),
    ("GpuctlUseOutsideQueues", 'gpuctl_card_seconds_total{namespace="x",queue=""}', "0+9000"),
]
"""The alert, a series, and its value or its start and step."""


def case(alert, changed):
    """After 90 minutes of these series, that alert fires and no other."""
    series = [
        {"series": name, "values": f"{value if '+' in value else value + '+0'}x{MINUTES}"}
        for name, value in (HEALTHY | changed).items()
    ]
    firing = [{"labels": f'{{alertname="{alert}"}}', "value": 1}] if alert else []
    asked = {"expr": 'count by (alertname) (ALERTS{alertstate="firing"})', "exp_samples": firing}
    return {"input_series": series, "promql_expr_test": [asked | {"eval_time": f"{MINUTES}m"}]}


def test_each_alert_fires_for_its_fault_alone_and_none_for_a_healthy_cluster(tmp_path):
    (group,) = yaml.safe_load(RULES.read_text())["groups"]
    assert {rule["alert"] for rule in group["rules"]} == {alert for alert, _, _ in FAULTS}
    if not shutil.which("apt-get"):
        pytest.skip("promtool is fetched with apt-get")
    cases = [case("", {}), *(case(alert, {name: value}) for alert, name, value in FAULTS)]
    tests = {"rule_files": [str(RULES)], "tests": [each | {"interval": "1m"} for each in cases]}
    (path := tmp_path / "tests.json").write_text(json.dumps(tests))
    done = subprocess.run([tools.promtool(), "test", "rules", path], capture_output=True, text=True)
    assert done.returncode == 0 and "SUCCESS" in done.stdout, done.stdout + done.stderr
