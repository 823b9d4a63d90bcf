"""AdmissionReviews that are malformed, or hold a pod that is."""

import asyncio
import base64
import copy
import json

import pytest
from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer
from prometheus_client import CollectorRegistry

from gpuctl.config.serve import ServeSettings
from gpuctl.hardware.machine import load_machine
from gpuctl.scheduling.state import ClusterState
from gpuctl.server.webhook import review
from gpuctl.server.webhook.steps import Webhook
from tests.fake_api import FakeApi
from tests.testbed import specs

ODD = [None, 7, True, "text", "", [], [None], [7], [{}], {}, {"name": None}]


def answers(bodies, path, nodes=()):
    """The status and the text of the reply to each."""

    async def ask():
        state = ClusterState()
        for each in nodes:
            state.ledger.set_node(each)
        app, steps = web.Application(), Webhook(ServeSettings(), FakeApi(), state).steps()
        app.add_routes(review.routes(steps, CollectorRegistry()))
        async with TestClient(TestServer(app)) as client:
            replies = [await client.post(path, data=body) for body in bodies]
            return [(reply.status, await reply.text()) for reply in replies]

    return asyncio.run(ask())


def review_of(limits):
    env, sources = [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "none"}], [{"prefix": "N"}]
    main = specs.container(env=env, envFrom=sources) | {"resources": {"limits": limits}}
    pod = specs.pod("p", main, tolerations=[{"key": "k"}], schedulingGates=[{"name": "g"}])
    return {"request": {"uid": "u", "namespace": "default", "object": pod}}


def spoiled(value):
    """Copies in which one part, at any depth, is something else."""
    yield from ODD
    keys = (
        value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    )
    for key in keys:
        for part in spoiled(value[key]):
            changed = copy.copy(value)
            changed[key] = part
            yield changed


@pytest.mark.parametrize(
    ("path", "limits"),
    [
        ("/admit", {"gpuctl.io/memory": "1Gi"}),
        ("/translate", {"nvidia.com/gpu": "1"}),
        ("/hide", {"cpu": "1"}),
    ],
)
def test_no_field_of_the_wrong_type_is_a_server_error(path, limits):
    bodies = [json.dumps(each) for each in spoiled(review_of(limits))]
    replies = answers(bodies, path)
    assert [body for body, reply in zip(bodies, replies, strict=True) if reply[0] >= 500] == []
    assert {status for status, _ in replies} == {200, 400}


def test_a_new_ephemeral_container_is_kept_from_the_cards():
    body = review_of({"gpuctl.io/gpu": "1"})
    request = body["request"]
    request["object"]["spec"]["ephemeralContainers"] = [{"name": "first"}]
    request["oldObject"] = copy.deepcopy(request["object"])
    request["object"]["spec"]["ephemeralContainers"].append({"name": "second"})
    [(_, reply)] = answers([json.dumps(body)], "/hide")
    [change] = json.loads(base64.b64decode(json.loads(reply)["response"]["patch"]))
    void = {"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}
    assert change["value"] == [{"name": "first"}, {"name": "second", "env": [void]}]


@pytest.mark.parametrize(("node_name", "is_hidden"), [("adopted", True), ("other", False)])
def test_another_systems_gpu_is_no_booking_on_a_node_of_gpuctls(node_name, is_hidden):
    """Its kubelet would admit the pod, and hand it nothing."""
    body = review_of({"nvidia.com/gpu": "1"})
    spec = body["request"]["object"]["spec"]
    spec["nodeName"], spec["containers"][0]["env"] = node_name, []
    [(_, reply)] = answers([json.dumps(body)], "/hide", [load_machine("4xt4").node("adopted")])
    assert ("patch" in json.loads(reply)["response"]) == is_hidden


def test_a_refusal_names_the_field_and_what_is_no_review_is_a_bad_request():
    wrong = review_of({"gpuctl.io/gpu": "1"})
    wrong["request"]["object"]["spec"]["containers"][0]["env"] = "text"
    (_, refusal), *rest = answers([json.dumps(wrong), b"", b"\xff", b"[" * 100_000], "/admit")
    assert "spec.containers[0].env" in json.loads(refusal)["response"]["status"]["message"]
    assert [status for status, _ in rest] == [400] * 3


@pytest.mark.parametrize("levels", [600, 5000])
def test_a_pod_with_deeply_nested_fields_is_admitted(levels):
    body = review_of({"gpuctl.io/gpu": "1"})
    body["request"]["object"]["metadata"]["managedFields"] = "DEEP"
    text = json.dumps(body).replace('"DEEP"', "[" * levels + "]" * levels)
    [(status, reply)] = answers([text], "/admit")
    assert (status, json.loads(reply)["response"]["allowed"]) == (200, True)
