"""The pods that run gpuctl, and what they need around them."""

import hashlib
from collections.abc import Iterator

import yaml

from gpuctl.config.agent import AgentSettings
from gpuctl.config.serve import ServeSettings
from gpuctl.install.options import Options, resource
from gpuctl.install.rbac import TLS_SECRET
from gpuctl.install.scheduler import scheduler_config
from gpuctl.objects import installation, names
from gpuctl.objects.installation import labels_of
from gpuctl.objects.meta import Json

WEBHOOK_PORT, USAGE_PORT, METRICS_PORT = 9443, 9444, 8879

_PRIORITY_CLASS = "gpuctl-critical"
_EXTENDER = ServeSettings().listen
_UNPRIVILEGED = {
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    "readOnlyRootFilesystem": True,
    "runAsNonRoot": True,
    "runAsUser": 65532,
}


def workloads(options: Options) -> Iterator[Json]:
    namespace = options.namespace
    yield resource(
        "scheduling.k8s.io/v1/PriorityClass",
        _PRIORITY_CLASS,
        "priority",
        value=1_000_000_000,
        description="gpuctl's own pods. GPU pods cannot start without them.",
    )
    files = {
        "gpuctl.yaml": yaml.safe_dump(options.settings),
        "scheduler.yaml": yaml.safe_dump(
            scheduler_config(f"http://{_EXTENDER}", lease_namespace=namespace)
        ),
    }
    yield resource("v1/ConfigMap", "gpuctl", "settings", namespace, data=files)
    digest = hashlib.sha256(repr(files).encode()).hexdigest()[:16]
    controller = _gpuctl(options, "controller", [], "50m", "128Mi")
    for component, containers in (("scheduler", _scheduler(options)), ("controller", [controller])):
        selector = {"matchLabels": labels_of(component)}
        apart = {"labelSelector": selector, "topologyKey": "kubernetes.io/hostname"}
        preferred = [{"weight": 100, "podAffinityTerm": apart}]
        affinity = {
            "podAntiAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": preferred}
        }
        template = _template(component, digest, containers, affinity=affinity)
        if options.tls_secret and component == "scheduler":
            secret = {"secretName": options.tls_secret}
            template["spec"]["volumes"].append({"name": "tls", "secret": secret})
        name, spec = (
            f"gpuctl-{component}",
            {"replicas": 2, "selector": selector, "template": template},
        )
        yield resource("apps/v1/Deployment", name, component, namespace, spec=spec)
        budget = {
            "maxUnavailable": 1,
            "selector": selector,
            "unhealthyPodEvictionPolicy": "AlwaysAllow",
        }
        yield resource("policy/v1/PodDisruptionBudget", name, component, namespace, spec=budget)
    ports = [{"name": "webhook", "port": WEBHOOK_PORT}, {"name": "usage", "port": USAGE_PORT}]
    service = {"selector": labels_of("scheduler"), "ports": ports}
    yield resource("v1/Service", installation.SERVICE, "scheduler", namespace, spec=service)
    yield _agent(options, digest)


def _template(component: str, digest: str, containers: list[Json], **spec: object) -> Json:
    # The executable unpacks itself into /tmp.
    volumes = [
        {"name": "settings", "configMap": {"name": "gpuctl"}},
        {"name": "tmp", "emptyDir": {}},
    ]
    # A change of settings restarts the pods.
    annotations = {f"{names.PREFIX}settings-digest": digest}
    return {
        "metadata": {"labels": labels_of(component), "annotations": annotations},
        "spec": {
            "serviceAccountName": f"gpuctl-{component}",
            "priorityClassName": _PRIORITY_CLASS,
            "enableServiceLinks": False,  # the Service would set variables that begin with GPUCTL_
            "containers": containers,
            "volumes": volumes,
            **spec,
        },
    }


def _probes(port: int, ready_path: str, scheme: str = "HTTP") -> Json:
    def probe(path: str, period_s: int, failures: int) -> Json:
        return {
            "httpGet": {"path": path, "port": port, "scheme": scheme},
            "periodSeconds": period_s,
            "timeoutSeconds": 5,
            "failureThreshold": failures,
        }

    return {
        "startupProbe": probe("/healthz", 2, 150),
        "livenessProbe": probe("/healthz", 10, 6),
        "readinessProbe": probe(ready_path, 3, 3),
    }


def _from_field(variable: str, path: str) -> Json:
    return {"name": variable, "valueFrom": {"fieldRef": {"fieldPath": path}}}


def _gpuctl(options: Options, command: str, flags: list[str], cpu: str, memory: str) -> Json:
    """There is no memory limit: the need grows with the cluster, and a kill would be an outage."""
    common = [
        "--config=/etc/gpuctl/gpuctl.yaml",
        f"--namespace={options.namespace}",
        f"--metrics-listen=:{METRICS_PORT}",
    ]
    return {
        "name": command,
        "image": options.image,
        "args": [command, *common, *flags],
        "ports": [{"name": "metrics", "containerPort": METRICS_PORT}],
        "resources": {"requests": {"cpu": cpu, "memory": memory}},
        "securityContext": _UNPRIVILEGED,
        "volumeMounts": [
            {"name": "settings", "mountPath": "/etc/gpuctl", "readOnly": True},
            {"name": "tmp", "mountPath": "/tmp"},
        ],
        **_probes(METRICS_PORT, "/readyz"),
    }


def _scheduler(options: Options) -> list[Json]:
    flags = [
        f"--listen={_EXTENDER}",
        f"--webhook-listen=:{WEBHOOK_PORT}",
        f"--usage-listen=:{USAGE_PORT}",
        "--replica-name=$(POD_NAME)",
    ]
    if options.tls_secret:
        files = {"cert": "tls.crt", "key": "tls.key", "ca": "ca.crt"}
        flags += [f"--tls-{flag}-file=/etc/gpuctl-tls/{name}" for flag, name in files.items()]
    else:
        flags.append(f"--tls-secret={TLS_SECRET}")
    serve = _gpuctl(options, "serve", flags, "200m", "256Mi")
    serve["env"] = [_from_field("POD_NAME", "metadata.name")]
    if options.tls_secret:
        serve["volumeMounts"].append({"name": "tls", "mountPath": "/etc/gpuctl-tls"})
    image = "registry.k8s.io/kube-scheduler:v1.{}.{}".format(*options.release)
    scheduler = {
        "name": "kube-scheduler",
        "image": options.scheduler_image or image,
        "command": ["kube-scheduler", "--config=/etc/gpuctl/scheduler.yaml"],
        "resources": {"requests": {"cpu": "100m", "memory": "128Mi"}},
        "securityContext": _UNPRIVILEGED,
        "volumeMounts": serve["volumeMounts"][:1],
        **_probes(10259, "/healthz", "HTTPS"),
    }
    return [serve, scheduler]


def _agent(options: Options, digest: str) -> Json:
    agent = _gpuctl(options, "agent", ["--node-name=$(NODE_NAME)"], "50m", "192Mi")
    agent["securityContext"] = {"privileged": True, "runAsUser": 0}
    agent["env"] = [
        _from_field("NODE_NAME", "spec.nodeName"),
        {"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"},
        {"name": "NVIDIA_DRIVER_CAPABILITIES", "value": "utility"},
        {"name": "NVIDIA_MIG_CONFIG_DEVICES", "value": "all"},
        {"name": "NVIDIA_MIG_MONITOR_DEVICES", "value": "all"},
    ]
    template = _template(
        "agent",
        digest,
        [agent],
        hostPID=True,  # the driver names processes by their PIDs on the host
        nodeSelector={installation.ENABLED_LABEL: "true"},
        tolerations=[{"operator": "Exists"}],
        **({"runtimeClassName": options.runtime_class} if options.runtime_class else {}),
    )
    usual, given = AgentSettings(), options.settings
    kubelet_dir = given.get("kubeletDir", usual.kubelet_dir)
    folders = {
        "device-plugins": f"{kubelet_dir}/device-plugins",
        "pod-resources": f"{kubelet_dir}/pod-resources",
        "state": given.get("stateDir", usual.state_dir),
        "cgroups": given.get("cgroupRoot", usual.cgroup_root),
    }
    if given.get("delivery") == "cdi":
        folders |= {f"cdi-{n}": path for n, path in enumerate(given.get("cdiDirs", usual.cdi_dirs))}
    for name, path in folders.items():
        agent["volumeMounts"].append({"name": name, "mountPath": path})
        host_path = {"path": path, "type": "DirectoryOrCreate"}
        template["spec"]["volumes"].append({"name": name, "hostPath": host_path})
    spec = {"selector": {"matchLabels": labels_of("agent")}, "template": template}
    return resource("apps/v1/DaemonSet", "gpuctl-agent", "agent", options.namespace, spec=spec)
