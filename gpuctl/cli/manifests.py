"""`gpuctl manifests`."""

import re
from typing import Any

import click

from gpuctl.errors import InputError
from gpuctl.objects import names
from gpuctl.text import quoted


@click.command()
@click.option(
    "--only", type=click.Choice(["crds", "scheduler-config"]), help="Print just this part."
)
@click.option("--image", help="gpuctl's image.  [default: gpuctl:VERSION]")
@click.option("--namespace", envvar="GPUCTL_NAMESPACE", default=names.NAMESPACE, show_default=True)
@click.option(
    "--kubernetes-version",
    default="1.34.3",
    show_default=True,
    help="The cluster's. It selects kube-scheduler's image.",
)
@click.option("--scheduler-image", default="", help="kube-scheduler's image, if it is mirrored.")
@click.option("--runtime-class", default="", help="For the agent, if NVIDIA's is not the default.")
@click.option(
    "--supplied-tls",
    "tls_secret",
    metavar="SECRET",
    default="",
    help="Serve the tls.crt, tls.key and ca.crt of this Secret.",
)
@click.option("--hide-gpus", is_flag=True, help="Hide the cards from containers that ask for none.")
@click.option("--emulate", metavar="PRESET", help="Run the agents on emulated cards.")
@click.option(
    "--config", metavar="FILE", type=click.Path(), help="Settings for the installed programs."
)
@click.option(
    "--extender-url",
    default="http://127.0.0.1:8878",
    show_default=True,
    help="Where serve listens, for --only scheduler-config.",
)
def manifests(
    only: str | None, extender_url: str, config: str | None, emulate: str | None, **chosen: Any
) -> None:
    """Print everything that a cluster needs, for `kubectl apply -f -`."""
    from importlib.metadata import version

    from gpuctl.config.load import effective
    from gpuctl.hardware.presets import PRESETS
    from gpuctl.install.crds import crds
    from gpuctl.install.manifests import as_yaml
    from gpuctl.install.manifests import manifests as everything
    from gpuctl.install.options import Options
    from gpuctl.install.scheduler import scheduler_config

    if not re.fullmatch(r"https?://[^/\s]+(/\S*)?", extender_url):
        raise InputError(f"--extender-url is {quoted(extender_url)}; write http://HOST:PORT")
    if emulate and emulate not in PRESETS:
        raise InputError(f"--emulate is {quoted(emulate)}; use one of {', '.join(PRESETS)}")
    if only:
        objects = crds() if only == "crds" else [scheduler_config(extender_url)]
    else:
        # This shell's variables and kubeconfig mean nothing inside the cluster.
        usual, given = effective({}, {}), effective({"config": config, "emulate": emulate}, {})
        usual |= {key: given[key] for key in ("kubeconfig", "context", "namespace")}
        chosen["settings"] = {key: value for key, value in given.items() if value != usual[key]}
        chosen["image"] = chosen["image"] or f"gpuctl:{version('gpuctl')}"
        objects = everything(Options(**chosen))
    click.echo(as_yaml(objects), nl=False)
