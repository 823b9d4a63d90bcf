"""`gpuctl manifests` asks the cluster for its versions."""

import contextlib
import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from gpuctl.install import versions
from tests.install.printed import by_name, may_proxy, scheduler_image
from tests.running import run
from tests.testbed.processes import free_port


def kubeconfig(folder, port):
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "mock",
        "contexts": [{"name": "mock", "context": {"cluster": "mock", "user": "mock"}}],
        "clusters": [{"name": "mock", "cluster": {"server": f"http://127.0.0.1:{port}"}}],
        "users": [{"name": "mock", "user": {}}],
    }
    (file := folder / "kubeconfig").write_text(json.dumps(config))
    return str(file)


@pytest.fixture
def ask(tmp_path):
    """Runs `manifests` against a server with this /version, and kubelets unless they are None."""

    @contextlib.contextmanager
    def serving(answers):
        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                answer = answers[self.path.partition("?")[0]]
                self.send_response(200 if answer else 403)
                self.end_headers()
                self.wfile.write(json.dumps(answer or {"message": "forbidden"}).encode())

            def log_message(self, *_):
                pass

        with HTTPServer(("127.0.0.1", 0), Handler) as server:
            thread = threading.Thread(target=server.serve_forever, args=[0.01])
            thread.start()
            try:
                yield server.server_port
            finally:
                server.shutdown()
                thread.join()

    def manifests(version, kubelets=(), *flags, **more):
        nodes = [{"status": {"nodeInfo": {"kubeletVersion": each}}} for each in kubelets or ()]
        listed = None if kubelets is None else {"metadata": {}, "items": nodes}
        with serving(
            {"/version": {"gitVersion": version, **more}, "/api/v1/nodes": listed}
        ) as port:
            return run("manifests", *flags, env={"KUBECONFIG": kubeconfig(tmp_path, port)})

    return manifests


@pytest.mark.parametrize(
    ("version", "kubelets", "tag", "proxy"),
    [
        ("v1.33.5-gke.1", ["v1.33.5-gke.1", ""], "v1.33.5", False),
        ("v1.33.4", ["v1.33.4", "v1.31.4-eks-2"], "v1.33.4", True),
        ("v1.31.4+k3s1", [], "v1.31.4", True),
        ("v1.34.1", ["v1.34.1"], "v1.34.3", False),
    ],
)
def test_the_manifests_follow_the_cluster(ask, version, kubelets, tag, proxy):
    result = ask(version, kubelets)
    objects = by_name(result.stdout)
    assert scheduler_image(objects) == f"registry.k8s.io/kube-scheduler:{tag}"
    assert (may_proxy(objects), result.stderr) == (proxy, "")


def test_a_server_that_emulates_an_older_release_gets_that_ones_scheduler(ask):
    result = ask("v1.34.3", emulationMinor="33")
    assert scheduler_image(by_name(result.stdout)).endswith(":v1.33.4")


def test_flags_outrank_the_cluster(ask):
    assert not may_proxy(by_name(ask("v1.34.3", ["v1.31.0"], "--oldest-kubelet", "1.34").stdout))
    result = ask("v1.31.4", ["v1.31.4"], "--kubernetes-version", "1.34.3")
    assert result.stdout == run("manifests").stdout


def test_nodes_that_cannot_be_listed_get_a_warning(ask):
    result = ask("v1.33.4", None)
    assert scheduler_image(by_name(result.stdout)).endswith(":v1.33.4")
    assert "--oldest-kubelet" in result.stderr


def test_a_cluster_that_is_too_old_is_refused(ask):
    result = ask("v1.30.9")
    assert (result.exit_code, result.stdout) == (2, "")
    assert "v1.30.9; gpuctl needs 1.31" in result.stderr


def test_with_no_cluster_it_prints_with_a_warning(ask, tmp_path, monkeypatch):
    monkeypatch.setattr(versions, "_PATIENCE_S", 0.05)
    wanted = run("manifests", "--kubernetes-version", versions.ASSUMED_VERSION).stdout
    (broken := tmp_path / "broken").write_text("{")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        results = [
            run("manifests"),
            run("manifests", env={"KUBECONFIG": str(broken)}),
            run("manifests", env={"KUBECONFIG": kubeconfig(tmp_path, free_port())}),
            run("manifests", env={"KUBECONFIG": kubeconfig(tmp_path, silent.getsockname()[1])}),
            ask("v0.0.0-master"),
        ]
    for result in results:
        assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (0, wanted, 1)
        assert result.stderr.startswith("warning: ") and "--kubernetes-version" in result.stderr


def test_a_cluster_that_is_named_must_answer(tmp_path):
    result = run("manifests", "--kubeconfig", kubeconfig(tmp_path, free_port()))
    assert (result.exit_code, result.stdout) == (1, "")


@pytest.mark.parametrize("part", ["crds", "scheduler-config"])
def test_a_part_needs_no_cluster(part):
    result = run("manifests", "--only", part)
    assert (result.exit_code, result.stderr) == (0, "")
