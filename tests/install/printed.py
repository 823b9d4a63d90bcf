"""What `gpuctl manifests` prints, parsed."""

import yaml

from tests.running import run


def by_name(text):
    """Objects by ``Kind/name``."""
    objects = [each for each in yaml.load_all(text, yaml.CSafeLoader) if each]
    found = {f"{each['kind']}/{each['metadata']['name']}": each for each in objects}
    assert len(found) == len(objects)
    return found


def with_settings(folder, settings):
    (file := folder / "settings.yaml").write_text(yaml.safe_dump(settings))
    return ("--config", file)


def printed(*flags):
    result = run("manifests", "--kubernetes-version", "1.34.3", *flags)
    assert (result.exit_code, result.stderr) == (0, "")
    return by_name(result.stdout)


def pod_of(objects, component):
    kind = "DaemonSet" if component == "agent" else "Deployment"
    return objects[f"{kind}/gpuctl-{component}"]["spec"]["template"]["spec"]


def scheduler_image(objects):
    return pod_of(objects, "scheduler")["containers"][1]["image"]


def may(objects, role, verb, resource):
    rules = objects[role]["rules"]
    return any(verb in rule["verbs"] and resource in rule["resources"] for rule in rules)


def may_proxy(objects):
    return may(objects, "ClusterRole/gpuctl-agent", "get", "nodes/proxy")


REFUSED_SETTINGS = [
    ({"policy": "sprad"}, "sprad"),
    ({"policy": "Binpack"}, "Binpack"),
    ({"listen": "0.0.0.0:8878"}, "listen"),
    ({"listen": ":8878"}, "listen"),
    ({"webhookListen": ":70000"}, "70000"),
    ({"metricsListen": ":8878"}, "port 8878"),
    ({"emulate": "4xt44"}, "emulate|4xt44"),
    ({"tlsCertFile": "/tls.crt"}, "tlsCertFile|tls-cert-file"),
    ({"tlsCaFile": "/ca.crt"}, "tlsCaFile|tls-ca-file"),
    ({"holdSeconds": 0}, "holdSeconds"),
    ({"holdSecond": 1}, "holdSecond"),
]
"""Settings that a program refuses wherever it runs, and a pattern that the refusal must match."""

REFUSED_IN_PODS = [
    ({"tlsCertFile": "/tls.crt", "tlsKeyFile": "/tls.key"}, "tlsCertFile"),
    ({"usageListen": ":9443"}, "port 9443"),
    ({"webhookListen": ":8879"}, "port 8879"),
    ({"webhookListen": ":10259"}, "port 10259"),
    ({"webhookListen": ":443"}, "from 1024"),
    ({"listen": "127.0.0.1:0"}, "from 1024"),
    ({"stateDir": "state"}, "from /"),
    ({"kubeletDir": "/var/../kubelet"}, "from /"),
    ({"stateDir": "/tmp"}, "/tmp twice"),
]
"""Settings that could work for a plain process, but clash with what the manifests do."""
