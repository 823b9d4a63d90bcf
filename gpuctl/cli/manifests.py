"""`gpuctl manifests`."""

import re
from collections.abc import Callable
from typing import Any

import click

from gpuctl.cli.options import F
from gpuctl.cli.output import warn
from gpuctl.cli.plugins import load_policy_plugins
from gpuctl.cli.sources import on_cluster
from gpuctl.errors import InputError, RunError
from gpuctl.objects import names
from gpuctl.text import quoted


def _repeated(*flag: str, metavar: str, help: str) -> Callable[[F], F]:
    return click.option(*flag, metavar=metavar, multiple=True, help=f"{help} May be repeated.")


@click.command()
@click.option(
    "--only",
    type=click.Choice(["crds", "scheduler-config"]),
    help="Print just this part. crds is all that plain processes need in the cluster.",
)
@click.option(
    "--uninstall",
    is_flag=True,
    help="Print what to delete, which leaves out the CRDs. Exit 1 while nodes have GPU pods.",
)
@click.option("--image", help="gpuctl's image.  [default: gpuctl:VERSION]")
@click.option("--namespace", envvar="GPUCTL_NAMESPACE", default=names.NAMESPACE, show_default=True)
@click.option(
    "--kubernetes-version",
    metavar="VERSION",
    help="Print for this version, which selects kube-scheduler's image; else ask the cluster.",
)
@click.option(
    "--oldest-kubelet",
    metavar="VERSION",
    default="",
    help="Before 1.33 the agent needs nodes/proxy. Else as --kubernetes-version or the nodes say.",
)
@click.option("--kubeconfig", type=click.Path(), help="The cluster to ask; else as kubectl would.")
@click.option("--context", help="Its kubeconfig context; else the current one.")
@click.option("--scheduler-image", default="", help="kube-scheduler's image, if it is mirrored.")
@_repeated("--pull-secret", "pull_secrets", metavar="SECRET", help="For pulling the images.")
@click.option(
    "--runtime-class",
    default="",
    help="For the agent and GPU pods, if NVIDIA's runtime is not the default.",
)
@click.option(
    "--supplied-tls",
    "tls_secret",
    metavar="SECRET",
    default="",
    help="Serve the tls.crt, tls.key and ca.crt of this Secret.",
)
@click.option(
    "--hide-gpus/--no-hide-gpus",
    default=True,
    help="Hide the cards from containers that ask for none.  [default: on]",
)
@click.option(
    "--host-network", is_flag=True, help="For an API server that reaches nodes but not pods."
)
@click.option(
    "--replicas",
    type=click.IntRange(1, 9),
    default=2,
    show_default=True,
    help="Of the scheduler, and of the controller.",
)
@_repeated(
    "--toleration",
    "tolerations",
    metavar="KEY[=VALUE][:EFFECT]",
    help="A taint that the scheduler and the controller tolerate.",
)
@_repeated("--node-selector", metavar="KEY=VALUE", help="A label that their nodes must have.")
@click.option("--affinity", metavar="YAML", default="", help="Their affinity, as in a pod's spec.")
@_repeated(
    "--pod-annotation", "pod_annotations", metavar="KEY=VALUE", help="For all of gpuctl's pods."
)
@_repeated(
    "--agent-node-selector",
    metavar="KEY=VALUE",
    help="A label that an agent's node must have, beside gpuctl.io/enabled=true.",
)
@_repeated(
    "--resources",
    metavar="PATH=AMOUNT",
    help="Such as serve.limits.memory=2Gi; also for kube-scheduler, controller and agent.",
)
@click.option("--pod-monitor", is_flag=True, help="Add a PodMonitor for the Prometheus Operator.")
@_repeated(
    "--pod-monitor-label",
    "pod_monitor_labels",
    metavar="KEY=VALUE",
    help="Add the PodMonitor, with this label for your Prometheus to select.",
)
@click.option("--prometheus-rule", is_flag=True, help="Add the alerts, as a PrometheusRule.")
@_repeated(
    "--prometheus-rule-label",
    "prometheus_rule_labels",
    metavar="KEY=VALUE",
    help="Add the PrometheusRule, with this label for your Prometheus to select.",
)
@click.option("--emulate", metavar="PRESET", help="Run the agents on emulated cards.")
@click.option(
    "--hand-off",
    type=click.Choice(["device-plugin", "dra"]),
    help="How kubelets reach the agents; else as the settings say.",
)
@click.option(
    "--config", metavar="FILE", type=click.Path(), help="Settings for the installed programs."
)
@click.option(
    "--extender-url",
    default="http://127.0.0.1:8878",
    show_default=True,
    help="Where serve listens, for --only scheduler-config.",
)
def manifests(only: str | None, uninstall: bool, extender_url: str, **chosen: Any) -> None:
    """Print everything that a cluster needs, for `kubectl apply -f -`."""
    from gpuctl.config.common import HandOffSettings
    from gpuctl.config.load import load
    from gpuctl.install.crds import crds
    from gpuctl.install.manifests import as_yaml
    from gpuctl.install.priority import class_for_own_pods
    from gpuctl.install.scheduler import scheduler_config
    from gpuctl.operations.uninstall import require_no_tenants

    if not re.fullmatch(r"https?://[^/\s]+(/\S*)?", extender_url):
        raise InputError(f"--extender-url is {quoted(extender_url)}; write http://HOST:PORT")
    if only and uninstall:
        raise click.UsageError("--only and --uninstall exclude each other")
    if only == "crds":
        objects = [*crds(), class_for_own_pods()]
    elif only:
        hand_off = load(HandOffSettings, {key: chosen[key] for key in ("config", "hand_off")})
        objects = [scheduler_config(extender_url, dra=hand_off.hand_off == "dra")]
    else:
        objects = _everything(**chosen)
    if uninstall:
        access = {key: chosen[key] for key in ("config", "kubeconfig", "context")}
        on_cluster(access, lambda client: require_no_tenants(client, lambda line: warn([line])))
        objects = [each for each in objects if each["kind"] != "CustomResourceDefinition"]
    click.echo(as_yaml(objects), nl=False)


def _everything(
    config: str | None,
    emulate: str | None,
    hand_off: str | None,
    kubernetes_version: str | None,
    kubeconfig: str | None,
    context: str | None,
    **chosen: Any,
) -> list[dict[str, Any]]:
    from dataclasses import replace
    from importlib.metadata import version

    from gpuctl.config.load import effective
    from gpuctl.install import flags, settings, versions
    from gpuctl.install.manifests import manifests as objects_of
    from gpuctl.install.options import Options

    load_policy_plugins()
    # This shell's variables mean nothing inside the cluster.
    given = effective({"config": config, "emulate": emulate, "hand_off": hand_off}, {})
    given["podRuntimeClass"] = given["podRuntimeClass"] or chosen["runtime_class"]
    chosen |= {
        "image": chosen["image"] or f"gpuctl:{version('gpuctl')}",
        "tolerations": flags.tolerations(chosen["tolerations"]),
        "node_selector": flags.labels("--node-selector", chosen["node_selector"]),
        "agent_node_selector": flags.labels("--agent-node-selector", chosen["agent_node_selector"]),
        "affinity": flags.affinity(chosen["affinity"]),
        "pod_annotations": flags.annotations(chosen["pod_annotations"]),
        "prometheus_rule": chosen["prometheus_rule"] or bool(chosen["prometheus_rule_labels"]),
        "prometheus_rule_labels": flags.labels(
            "--prometheus-rule-label", chosen["prometheus_rule_labels"]
        ),
        "resources": flags.resources(chosen["resources"]),
        "pod_monitor": chosen["pod_monitor"] or bool(chosen["pod_monitor_labels"]),
        "pod_monitor_labels": flags.labels("--pod-monitor-label", chosen["pod_monitor_labels"]),
    }
    options = Options(**chosen, settings=settings.changed(given))
    settings.check(options)
    warnings = settings.overridden(options, given)
    oldest = options.oldest_kubelet
    if kubernetes_version is not None:
        tag = versions.scheduler_version(kubernetes_version)
    else:
        access = {"config": config, "kubeconfig": kubeconfig, "context": context}
        try:
            found, oldest = on_cluster(
                access, lambda client: versions.ask_cluster(client, oldest, warnings.append)
            )
        except (InputError, RunError) as error:
            if kubeconfig or context:  # a cluster that was asked for by name must answer
                raise
            found = versions.ASSUMED_VERSION
            warnings.append(
                f"assuming Kubernetes {found}, and on an older cluster no pod would be scheduled; "
                f"give --kubernetes-version. The cluster could not be asked: {error}"
            )
        tag = versions.scheduler_version(found, "the cluster's version")
    if options.uses_dra:
        versions.require_dra(tag)
    objects = objects_of(replace(options, scheduler_version=tag, oldest_kubelet=oldest))
    warn(warnings)
    return objects
