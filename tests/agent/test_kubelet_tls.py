"""Which kubelet the agent sends its token to."""

import asyncio
import contextlib
import json

import pytest

from gpuctl.agent.deviceplugin.kubelet_api import KubeletApi
from gpuctl.agent.devices.host import Host
from gpuctl.config.agent import AgentSettings
from gpuctl.errors import RunError
from gpuctl.kube.access import find_access
from gpuctl.kube.client import Client
from gpuctl.objects.meta import Loose
from tests.kube.mock_server import Certificate, encoded, mock_server
from tests.testbed import hosts, specs

CLUSTER, OWN, STRANGER = (Certificate(name, ca=True) for name in ("cluster", "own", "stranger"))


def accepted(tmp_path, client, *signers, **settings):
    """For each signer in turn, whether one agent sends a call to a kubelet that it has signed."""

    async def ask():
        node, calls = Loose(), []
        async with client:
            api = KubeletApi(AgentSettings(**settings), client, lambda: node, Host(tmp_path))
            for signer in signers:
                with mock_server(tmp_path, signer) as kubelet:
                    node.status = {
                        "daemonEndpoints": {"kubeletEndpoint": {"Port": kubelet.server_port}}
                    }
                    with contextlib.suppress(RunError):
                        await api.pods()
                    calls.append(bool(kubelet.calls))
        return calls

    return asyncio.run(ask())


@pytest.fixture
def client(tmp_path):
    config = specs.kubeconfig("https://127.0.0.1:1")
    config["clusters"][0]["cluster"]["certificate-authority-data"] = encoded(CLUSTER.pem)
    (path := tmp_path / "kubeconfig").write_text(json.dumps(config))
    return Client(find_access(str(path)))


def test_a_self_signed_kubelet_is_known_by_the_file_in_its_folder(tmp_path, client):
    hosts.write(tmp_path, "/var/lib/kubelet/pki/kubelet.crt", OWN.pem)
    assert accepted(tmp_path, client, STRANGER, OWN, CLUSTER) == [False, True, True]


def test_a_kubelet_that_was_once_checked_is_never_taken_unchecked(tmp_path, client):
    assert accepted(tmp_path, client, CLUSTER, STRANGER) == [True, False]


@pytest.mark.parametrize(("setting", "sent"), [("auto", True), ("verify", False)])
def test_with_nothing_to_check_against_the_setting_decides(tmp_path, client, setting, sent):
    assert accepted(tmp_path, client, STRANGER, kubelet_tls=setting) == [sent]
