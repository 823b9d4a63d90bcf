"""From the same files and variables, gpuctl calls whom the real kubectl calls, as the same user."""

import asyncio
import json
import os
import subprocess
import sys

import pytest

from gpuctl.errors import InputError, RunError
from gpuctl.kube.access import find_access
from gpuctl.kube.client import ApiError, Client
from gpuctl.kube.proxy import choose_proxy
from tests.kube.mock_server import Certificate, encoded, mock_server
from tests.running import run
from tests.testbed import tools

PATH = "/api/v1/nodes/n"
EXEC_API = "client.authentication.k8s.io/v1"
CA = Certificate("intermediate", Certificate("root", ca=True), ca=True)
ALICE = Certificate("alice", CA)


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "config"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def api(tmp_path):
    with mock_server(tmp_path, CA) as server:
        yield server


@pytest.fixture(scope="module")
def kubectl():
    if reason := tools.why_no_control_plane():
        pytest.skip(reason)
    return tools.fetch() / "bin/kubectl"


@pytest.fixture
def agreed(kubectl, api):
    """Has both programs read a node, and returns the calls that each made, which must be equal."""

    def compare(*, fails=False, replies=()):
        api.replies[:] = replies
        done = subprocess.run(
            [kubectl, "get", "--raw", PATH], stdin=subprocess.DEVNULL, capture_output=True
        )
        assert bool(done.returncode) == fails, done.stderr
        wanted, api.calls, api.replies[:] = api.calls, [], replies
        if fails:
            with pytest.raises((InputError, RunError)):
                call("GET")
        else:
            call("GET")
        made, api.calls = api.calls, []
        assert made == wanted
        return made

    return compare


def call(*methods, path=PATH, patient=True):
    async def calling():
        async with Client(find_access(), patient=patient) as client:
            for method in methods:
                await client.request(method, path)

    asyncio.run(calling())


def cluster(server, **more):
    return {"server": server, "certificate-authority-data": encoded(CA.pem), **more}


def write(file, current=None, **sections):
    """Each section is a mapping from names to entries."""
    config = {"apiVersion": "v1", "kind": "Config", "current-context": current}
    for section, entries in sections.items():
        config[section] = [{"name": name, section[:-1]: body} for name, body in entries.items()]
    file.parent.mkdir(exist_ok=True)
    file.write_text(json.dumps(config))


def configure(folder, cluster, user):
    context = {"cluster": "c", "user": "u"}
    write(
        folder / "config", "x", clusters={"c": cluster}, users={"u": user}, contexts={"x": context}
    )


def plugin(folder, status, *, script="", version=EXEC_API, **more):
    reply = {"apiVersion": version, "kind": "ExecCredential", "status": status}
    (folder / "reply.json").write_text(json.dumps(reply))
    (folder / "login").write_text(
        f"#!/bin/sh\ncd {folder}\necho >> runs\n{script}\ncat reply.json\n"
    )
    (folder / "login").chmod(0o755)
    return {
        "exec": {"apiVersion": EXEC_API, "command": "./login", "interactiveMode": "Never"} | more
    }


def test_the_first_file_decides_each_name_and_paths_start_at_their_file(
    agreed, api, tmp_path, monkeypatch
):
    elsewhere = cluster(f"{api.url}/prod", **{"proxy-url": "socks5://127.0.0.1:1"})
    write(tmp_path / "a/config", users={"u": {"tokenFile": "token"}})
    write(
        tmp_path / "b/config",
        "staging",
        clusters={"c": {"server": f"{api.url}/staging", "certificate-authority": "../ca.pem"}},
        users={"u": {"token": "second", "as": "root"}},
    )
    write(
        tmp_path / "c/config",
        "prod",
        clusters={"c": elsewhere, "prod": elsewhere},
        contexts={
            "staging": {"cluster": "c", "user": "u", "namespace": "ml"},
            "prod": {"cluster": "prod", "user": "u"},
        },
    )
    for name, text in {"a/token": "first\n", "ca.pem": CA.pem, "empty": ""}.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setenv("KUBECONFIG", "missing::empty:a/config:b/config:c/config:a/config")
    assert agreed() == [
        {"method": "GET", "path": f"/staging{PATH}", "authorization": ["Bearer first"]}
    ]
    assert (find_access().context, find_access().namespace) == ("staging", "ml")
    result = run("node", "adopt", "n")
    assert (result.exit_code, api.calls[-1]["path"]) == (0, f"/staging{PATH}")
    assert result.stderr.startswith(f"using context staging ({api.url}/staging)\n")


@pytest.mark.parametrize(
    ("user", "seen"),
    [
        ({"token": "t"}, {"authorization": ["Bearer t"]}),
        ({"token": "old", "tokenFile": "token"}, {"authorization": ["Bearer new"]}),
        ({"username": "a", "password": "b"}, {"authorization": ["Basic YTpi"]}),
        (
            {"client-certificate-data": encoded(ALICE.pem), "client-key": "key"},
            {"certificate": "alice"},
        ),
        (
            {
                "token": "t",
                "as": "bob",
                "as-uid": "7",
                "as-groups": ["dev", "ops"],
                "as-user-extra": {"acme.com/team": ["a", "b"]},
            },
            {
                "authorization": ["Bearer t"],
                "impersonate-user": ["bob"],
                "impersonate-uid": ["7"],
                "impersonate-group": ["dev", "ops"],
                "impersonate-extra-acme.com%2fteam": ["a", "b"],
            },
        ),
    ],
    ids=["token", "token file", "password", "certificate", "impersonation"],
)
def test_the_same_identity_is_sent_under_an_intermediate_ca(user, seen, agreed, api, tmp_path):
    (tmp_path / "token").write_text("new")
    (tmp_path / "key").write_text(ALICE.key)
    configure(tmp_path, cluster(api.url), user)
    assert agreed() == [{"method": "GET", "path": PATH, **seen}]


def test_an_auth_providers_token_is_sent(agreed, api, tmp_path):
    parts = ('{"alg": "none"}', '{"exp": 4102444800}', "signature")
    token = ".".join(encoded(each).rstrip("=") for each in parts)
    config = {"id-token": token, "idp-issuer-url": api.url, "client-id": "c"}
    configure(tmp_path, cluster(api.url), {"auth-provider": {"name": "oidc", "config": config}})
    assert agreed() == [{"method": "GET", "path": PATH, "authorization": [f"Bearer {token}"]}]


def test_a_login_plugin_is_told_the_same_and_may_give_a_token_or_a_certificate(
    agreed, api, tmp_path
):
    extension = {"name": "client.authentication.k8s.io/exec", "extension": {"audience": "x"}}
    issued = {"token": "t", "clientCertificateData": ALICE.pem, "clientKeyData": ALICE.key}
    user = plugin(
        tmp_path,
        issued,
        script='echo "$1 $WHO $KUBERNETES_EXEC_INFO" >> told',
        args=["get"],
        env=[{"name": "WHO", "value": "me"}],
        provideClusterInfo=True,
    )
    configure(tmp_path, cluster(api.url, extensions=[extension]), user)
    [seen] = agreed()
    assert (seen["authorization"], seen["certificate"]) == (["Bearer t"], "alice")
    told = [line.split(" ", 2) for line in (tmp_path / "told").read_text().splitlines() if line]
    told = [(argument, who, json.loads(info)) for argument, who, info in told]
    assert told == [told[0]] * 2


@pytest.mark.parametrize(
    ("status", "options", "words"),
    [
        ({"token": "t"}, {"script": "exit 3"}, "login failed with exit code 3"),
        ({"token": "t"}, {"script": "echo hello"}, "printed no ExecCredential"),
        ({"token": "t"}, {"version": f"{EXEC_API}beta1"}, "correct its apiVersion"),
        ({"token": "t"}, {"command": "./absent", "installHint": "brew\ninstall"}, "brew install"),
        ({"token": "t"}, {"interactiveMode": "Always"}, "needs a terminal"),
        ({"clientKeyData": ALICE.key}, {}, "neither a token nor a certificate"),
    ],
)
def test_after_a_failed_login_nothing_is_called(status, options, words, agreed, api, tmp_path):
    configure(tmp_path, cluster(api.url), plugin(tmp_path, status, **options))
    assert agreed(fails=True) == []
    result = run("cordon", "n")
    assert (result.exit_code, words in result.stderr) == (1, True)


@pytest.mark.parametrize(
    ("expires", "replies", "runs"),
    [(None, [], 1), ("2001-01-01T00:00:00Z", [], 4), (None, [(401, {})], 2)],
)
def test_a_plugin_runs_again_only_on_expiry_or_a_401(expires, replies, runs, api, tmp_path):
    async def three_calls():
        async with Client(find_access()) as client:
            for _ in range(3):
                await asyncio.gather(client.request("GET", PATH), return_exceptions=True)

    user = plugin(tmp_path, {"token": "t", "expirationTimestamp": expires})
    configure(tmp_path, cluster(api.url), user)
    api.replies += replies
    asyncio.run(three_calls())
    assert len((tmp_path / "runs").read_text()) == runs


@pytest.mark.parametrize("original", ["/opt/lib", ""])
def test_a_plugin_does_not_get_the_executables_libraries(original, api, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "frozen", True, raising=False)
    monkeypatch.setenv("LD_LIBRARY_PATH", "/tmp/_MEI1")
    monkeypatch.setenv("LD_LIBRARY_PATH_ORIG", original)
    user = plugin(tmp_path, {"token": "t"}, script='printf "$LD_LIBRARY_PATH" > libraries')
    configure(tmp_path, cluster(api.url), user)
    call("GET")
    assert (tmp_path / "libraries").read_text() == original


def test_a_call_is_repeated_only_when_the_server_asks_for_that(agreed, api, tmp_path):
    configure(tmp_path, cluster(api.url), {"token": "t"})
    busy = (429, {"Retry-After": "0"})
    assert len(agreed(replies=[busy, (503, {"Retry-After": "0"})])) == 3
    assert len(agreed(replies=[busy] * 20, fails=True)) == 11
    assert len(agreed(replies=[(429, {})], fails=True)) == 1
    api.replies[:] = [busy]
    call("PATCH")
    for options in ({"path": "/api/v1/namespaces/a/pods/b/eviction"}, {"patient": False}):
        api.replies[:] = [busy]
        with pytest.raises(ApiError, match=r"not now \(429\)"):
            call("POST", **options)


def test_a_proxy_is_used_for_the_same_servers(agreed, api, tmp_path, monkeypatch):
    named = f"api.cluster.test:{api.server_port}"
    with mock_server() as proxy:
        monkeypatch.setenv("https_proxy", proxy.url.removeprefix("http://"))
        monkeypatch.setenv("NO_PROXY", "other.test,.api.cluster.test,cluster.test:1")
        configure(tmp_path, cluster(api.url), {"token": "t"})
        assert (len(agreed()), proxy.calls) == (1, [])
        configure(tmp_path, cluster(f"https://{named}"), {"token": "t"})
        assert (len(agreed()), proxy.calls) == (1, [named] * 2)
        monkeypatch.setenv("NO_PROXY", "*")
        configure(tmp_path, cluster(api.url, **{"proxy-url": proxy.url}), {"token": "t"})
        assert (len(agreed()), len(proxy.calls)) == (1, 4)


@pytest.mark.parametrize(
    ("host", "no_proxy", "exempt"),
    [
        ("api.corp.test", "x, CORP.test", True),
        ("corp.test", ".corp.test", False),
        ("api.corp.test", "*.corp.test", True),
        ("api.bigcorp.test", "corp.test", False),
        ("corp.test", "corp.test:443", True),
        ("corp.test:6443", "corp.test:443", False),
        ("10.1.2.3:6443", "bad/99,[,10.0.0.1/8", True),
        ("10.1.2.3", "2.3,192.168.0.0/16,fd00::/8", False),
        ("[fd00::1]:6443", "fd00:0::1", True),
        ("[fd00::1]:6443", "[fd00::1]:6443", True),
        ("anything", "*", True),
    ],
)
def test_no_proxy_means_what_it_means_to_go(host, no_proxy, exempt):
    environ = {"HTTPS_PROXY": "http://proxy:3128", "https_proxy": "other", "no_proxy": no_proxy}
    assert choose_proxy(f"https://{host}", "", environ) == (None if exempt else "http://proxy:3128")


def test_no_credentials_cross_a_network_in_the_clear(tmp_path):
    configure(tmp_path, {"server": "http://api.cluster.test"}, {"token": "t"})
    assert find_access().issue().authorization is None


@pytest.mark.parametrize(
    ("changes", "user", "words"),
    [
        ({"proxy-url": "socks5://127.0.0.1:1"}, {}, "proxy-url is a SOCKS proxy"),
        ({"server": "https://[oops"}, {}, "the server of context 'x' is not a URL"),
        ({"server": 5}, {}, "config, cluster 'c'"),
        ({"certificate-authority-data": "AAAA"}, {}, "cannot load the certificates"),
        ({}, {"client-certificate": "absent", "client-key": "absent"}, "absent"),
        ({}, {"as-groups": ["ops"]}, "add `as`"),
        ({}, {"exec": {"args": []}}, "command"),
    ],
)
def test_an_entry_that_cannot_be_used_is_named(changes, user, words, api, tmp_path):
    configure(tmp_path, cluster(api.url) | changes, user)
    result = run("cordon", "n")
    assert (result.exit_code, api.calls, result.stderr.count("\n")) == (2, [], 1)
    assert words in result.stderr


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("users: [{name: u, user: {token: SECRET: x}}]", "config"),
        ("- 1", "config"),
        ("contexts: [{name: x}]", "has no current-context"),
        ("{current-context: z, contexts: [{name: x}]}", "no context 'z'"),
        ("{current-context: x, contexts: [{name: x}, {name: x}]}", "two contexts named 'x'"),
    ],
)
def test_a_file_that_cannot_be_used_is_named_and_not_quoted(text, words, tmp_path):
    (tmp_path / "config").write_text(text)
    with pytest.raises(InputError, match=words) as caught:
        find_access()
    assert "SECRET" not in str(caught.value)
