"""The pods that run gpuctl, and what they need around them.

The Helm chart has the same objects, written by hand in packaging/chart/templates.
"""

import hashlib
import json
from collections.abc import Iterator

import yaml

from gpuctl.config.agent import AgentSettings
from gpuctl.config.common import Settings
from gpuctl.config.controller import ControllerSettings
from gpuctl.config.schema import settings_of
from gpuctl.config.serve import ServeSettings
from gpuctl.install.agent_host import agent_host
from gpuctl.install.limit_library import add_copier
from gpuctl.install.options import SERVICE_PORTS, Options, resource
from gpuctl.install.priority import AGENT_PRIORITY_CLASS, PRIORITY_CLASS
from gpuctl.install.rbac import TLS_SECRET
from gpuctl.install.scheduler import scheduler_config
from gpuctl.objects import installation, names
from gpuctl.objects.installation import labels_of
from gpuctl.objects.meta import Json

PROGRAMS: dict[str, type[Settings]] = {
    "scheduler": ServeSettings,
    "controller": ControllerSettings,
    "agent": AgentSettings,
}
_SETTINGS_MOUNT = {"name": "settings", "mountPath": "/etc/gpuctl", "readOnly": True}
_DISPOSABLE_VOLUMES = "cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes"
_TLS_DIR = "/etc/gpuctl-tls"
_UNPRIVILEGED = {
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    "readOnlyRootFilesystem": True,
    "runAsNonRoot": True,
    "runAsUser": 65532,
    "seccompProfile": {"type": "RuntimeDefault"},
}


def workloads(options: Options) -> Iterator[Json]:
    namespace = options.namespace
    files = {name: yaml.safe_dump(content) for name, content in _files(options).items()}
    yield resource("v1/ConfigMap", "gpuctl", "settings", namespace, data=files)
    yield _scheduler(options)
    yield _deployment(options, "controller", [_gpuctl(options, "controller")])
    ports = [
        {"name": name, "port": port, "targetPort": options.ports[name]}
        for name, port in SERVICE_PORTS.items()
        if name in options.ports
    ]
    service = {"selector": installation.SCHEDULER_LABELS, "ports": ports}
    yield resource("v1/Service", installation.SERVICE, "scheduler", namespace, spec=service)
    agents = {"selector": {"matchLabels": labels_of("agent")}, "template": agent_pod(options)}
    yield resource("apps/v1/DaemonSet", "gpuctl-agent", "agent", namespace, spec=agents)


def _files(options: Options) -> dict[str, Json]:
    extender_url = f"http://{options.serve.listen}"
    config = scheduler_config(extender_url, lease_namespace=options.namespace, dra=options.uses_dra)
    return {"gpuctl.yaml": options.settings, "scheduler.yaml": config}


def keys_read_by(component: str) -> list[str]:
    return [setting.key for setting in settings_of([PROGRAMS[component]])]


def _digest(options: Options, component: str) -> str:
    """Of what the component reads, so that a change restarts only the pods that it concerns."""
    keys = keys_read_by(component)
    files = {"gpuctl.yaml": {k: v for k, v in options.settings.items() if k in keys}}
    if component == "scheduler":
        files["scheduler.yaml"] = _files(options)["scheduler.yaml"]
    # Helm's toRawJson gives the same bytes.
    text = json.dumps(files, sort_keys=True, separators=(",", ":"), ensure_ascii=False)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _pod(options: Options, component: str, containers: list[Json], **spec: object) -> Json:
    """A pod template. Fields of `spec` that are empty are left out."""
    digest = {f"{names.PREFIX}settings-digest": _digest(options, component)}
    spec["imagePullSecrets"] = [{"name": name} for name in options.pull_secrets]
    return {
        "metadata": {
            "labels": labels_of(component),
            "annotations": options.pod_annotations | digest,
        },
        "spec": {
            "serviceAccountName": f"gpuctl-{component}",
            "enableServiceLinks": False,  # the Service would set variables that begin with GPUCTL_
            "containers": containers,
            "volumes": [
                {"name": "settings", "configMap": {"name": "gpuctl"}},
                {"name": "tmp", "emptyDir": {}},
            ],
            **{field: value for field, value in spec.items() if value},
        },
    }


def _deployment(options: Options, component: str, containers: list[Json]) -> Json:
    selector = {"matchLabels": labels_of(component)}
    apart = {
        "labelSelector": selector,
        "topologyKey": "kubernetes.io/hostname",
        # In a rollout, the old pods would make every node look as bad as that of the first new one.
        "matchLabelKeys": ["pod-template-hash"],
    }
    preferred = [{"weight": 100, "podAffinityTerm": apart}]
    template = _pod(
        options,
        component,
        containers,
        priorityClassName=PRIORITY_CLASS,
        affinity={
            "podAntiAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": preferred},
            **options.affinity,
        },
        nodeSelector=options.node_selector,
        tolerations=list(options.tolerations),
    )
    # Or neither `gpuctl repack` nor Cluster Autoscaler would empty its node.
    template["metadata"]["annotations"][_DISPOSABLE_VOLUMES] = "tmp"
    spec = {"replicas": options.replicas, "selector": selector, "template": template}
    name = f"gpuctl-{component}"
    return resource("apps/v1/Deployment", name, component, options.namespace, spec=spec)


def _probes(port: int, scheme: str = "HTTP") -> Json:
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
        # A kube-scheduler that watches an API which the cluster lacks fails this one alone.
        "readinessProbe": probe("/readyz", 3, 3),
    }


def _from_field(variable: str, path: str) -> Json:
    return {"name": variable, "valueFrom": {"fieldRef": {"fieldPath": path}}}


def _common_flags(options: Options) -> dict[str, str]:
    return {
        "namespace": options.namespace,
        "metricsListen": f":{options.ports['metrics']}",
        "metricsAuth": options.settings.get("metricsAuth", "token"),
    }


def serve_flags(options: Options) -> dict[str, str]:
    """By key, the settings that the manifests pass to `serve` as flags."""
    ports = options.ports
    supplied = {"tlsCertFile": "tls.crt", "tlsKeyFile": "tls.key", "tlsCaFile": "ca.crt"}
    supplied = {key: f"{_TLS_DIR}/{name}" for key, name in supplied.items()}
    return {
        **_common_flags(options),
        "listen": options.serve.listen,
        "webhookListen": f":{ports['webhook']}",
        "usageListen": f":{ports['usage']}" if "usage" in ports else "",
        # kube-scheduler writes its host name in the Lease.
        "replicaName": installation.OWN_HOST_NAME if options.host_network else "$(POD_NAME)",
        **(supplied if options.tls_secret else {"tlsSecret": TLS_SECRET}),
    }


def _gpuctl(options: Options, command: str, **passed: str) -> Json:
    """The container for one of gpuctl's programs. `passed` are settings, by key."""
    flags = {setting.key: setting.flag for setting in settings_of()}
    arguments = [
        f"{flags[key]}={value}" for key, value in (_common_flags(options) | passed).items()
    ]
    return {
        "name": command,
        "image": options.image,
        "args": [command, "--config=/etc/gpuctl/gpuctl.yaml", *arguments],
        "ports": [{"name": "metrics", "containerPort": options.ports["metrics"]}],
        "resources": options.resources[command],
        "securityContext": _UNPRIVILEGED,
        "volumeMounts": [_SETTINGS_MOUNT, {"name": "tmp", "mountPath": "/tmp"}],
        **_probes(options.ports["metrics"]),
    }


def _scheduler(options: Options) -> Json:
    serve = _gpuctl(options, "serve", **serve_flags(options))
    serve["env"] = [_from_field("POD_NAME", "metadata.name")]
    serve["ports"] = [{"name": name, "containerPort": port} for name, port in options.ports.items()]
    usual_image = f"registry.k8s.io/kube-scheduler:{options.scheduler_version}"
    scheduler = {
        "name": installation.SCHEDULER_CONTAINER,
        "image": options.scheduler_image or usual_image,
        "command": [
            "kube-scheduler",
            "--config=/etc/gpuctl/scheduler.yaml",
            f"--secure-port={options.scheduler_port}",
        ],
        "resources": options.resources[installation.SCHEDULER_CONTAINER],
        "securityContext": _UNPRIVILEGED,
        "volumeMounts": [_SETTINGS_MOUNT],
        **_probes(options.scheduler_port, "HTTPS"),
    }
    deployment = _deployment(options, "scheduler", [serve, scheduler])
    pod = deployment["spec"]["template"]["spec"]
    if options.tls_secret:
        serve["volumeMounts"].append({"name": "tls", "mountPath": _TLS_DIR})
        pod["volumes"].append({"name": "tls", "secret": {"secretName": options.tls_secret}})
    if options.host_network:
        pod["hostNetwork"] = True
        # A node has room for one replica's ports, and there may be no spare node.
        one_at_a_time = {"maxSurge": 0, "maxUnavailable": 1}
        deployment["spec"]["strategy"] = {"type": "RollingUpdate", "rollingUpdate": one_at_a_time}
    return deployment


def agent_pod(options: Options) -> Json:
    """The template of the agent's pod."""
    agent = _gpuctl(options, "agent", nodeName="$(NODE_NAME)")
    agent["securityContext"] = {"privileged": True, "runAsUser": 0}
    template = _pod(
        options,
        "agent",
        [agent],
        priorityClassName=AGENT_PRIORITY_CLASS,
        hostPID=True,  # the driver names processes by their PIDs on the host
        nodeSelector=options.agent_node_selector | {installation.ENABLED_LABEL: "true"},
        tolerations=[{"operator": "Exists"}],
        runtimeClassName=options.runtime_class,
    )
    host = agent_host(options.agent)
    agent["env"] = [_from_field("NODE_NAME", "spec.nodeName"), *host.env]
    agent["volumeMounts"] += host.mounts
    template["spec"]["volumes"] += host.volumes
    template["metadata"]["annotations"] |= host.annotations
    add_copier(template["spec"], options.agent)
    return template
