"""`gpuctl repack`."""

from typing import TYPE_CHECKING, Any

import click

from gpuctl.cli import output, safety, sources
from gpuctl.cli.cordon import timeout_option
from gpuctl.cli.options import settings_options
from gpuctl.config.common import AccessSettings

if TYPE_CHECKING:
    from gpuctl.kube.client import Client
    from gpuctl.operations.progress import Say


@click.command()
@click.option("--apply", "applies", is_flag=True, help="Make the moves, without asking.")
@click.option(
    "--surge", is_flag=True, help="Stop a Deployment's pod only once its replacement is ready."
)
@safety.allow_option
@click.option("-o", "--output", "form", type=click.Choice(["text", "json"]), default="text")
@click.option("--namespace", help="gpuctl's own, if it is not gpuctl-system.")
@timeout_option("How long one move may take, until the replacement is ready.")
@sources.from_option
@settings_options(AccessSettings)
def repack(
    applies: bool,
    surge: bool,
    allow: frozenset[str],
    form: str,
    timeout_s: float,
    files: tuple[str, ...],
    **flags: Any,
) -> None:
    """Show the safe moves that would empty nodes, or make them."""
    from gpuctl.config.common import ServiceSettings
    from gpuctl.config.load import load
    from gpuctl.inputs.snapshots import snapshot_of
    from gpuctl.operations import repack as repacking
    from gpuctl.report import repack as report
    from gpuctl.scheduling.repack import repack as plan_moves

    if applies and files:
        raise click.UsageError("--apply works on the cluster itself; leave out --from.")
    namespace = load(ServiceSettings, flags).namespace
    snapshot = snapshot_of(sources.read(files, flags))
    snapshot.keep_untranslated()
    kept = snapshot.kept_nodes | report.not_served(snapshot)
    plan = plan_moves(snapshot.state, allow=allow, kept=kept, cards=False)
    document = report.document(snapshot, plan)
    if form == "json":
        output.show_json(document)
    else:
        output.show(report.render(document, applies=applies))
    output.warn(snapshot.warnings)

    async def work(client: "Client", say: "Say") -> None:
        progress = say if form == "text" else lambda line: output.warn([line])
        await repacking.apply(client, namespace, plan.steps, timeout_s, progress, surge=surge)

    if applies and plan.steps:
        try:
            sources.change_cluster(flags, work)
        except KeyboardInterrupt:
            click.echo("stopped; a pod that is already evicted still gets its cards", err=True)
            raise SystemExit(130) from None
