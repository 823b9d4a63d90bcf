"""`gpuctl explain`."""

from typing import Any

import click

from gpuctl.cli import output, sources
from gpuctl.cli.options import settings_options
from gpuctl.cli.plugins import load_policy_plugins
from gpuctl.config.common import AccessSettings


@click.command()
@click.argument("pod")
@click.option("-n", "--namespace", help="The pod's namespace; or write NAMESPACE/POD.")
@click.option("-o", "--output", "form", type=click.Choice(["text", "json"]), default="text")
@click.option("--policy", metavar="NAME", help="The policy that serve runs with.")
@sources.from_option
@settings_options(AccessSettings)
def explain(
    pod: str,
    namespace: str | None,
    form: str,
    policy: str | None,
    files: tuple[str, ...],
    **flags: Any,
) -> None:
    """Say why a pod waits, who is in its way, and what would help.

    POD may also name a group or a workload, as [NAMESPACE/][KIND/]NAME.
    """
    from gpuctl.diagnose import explain as diagnosis
    from gpuctl.diagnose import jobs
    from gpuctl.diagnose.line import line_of_job, noted_by_serve
    from gpuctl.diagnose.scale_up import scale_up
    from gpuctl.inputs.snapshots import snapshot_of
    from gpuctl.report import explanation

    load_policy_plugins()
    written = pod.removeprefix("pod/").removeprefix("pods/").rpartition("/")[0]
    dump = sources.read(files, flags, own_namespace=namespace or written)
    snapshot, policy = snapshot_of(dump), sources.chosen_policy(policy, flags["config"])
    if settings := sources.serve_settings(flags["config"]):
        snapshot.state.shares.half_life_s = settings.fair_share_half_life_seconds
    try:
        entry = diagnosis.find_pod(snapshot, pod, namespace)
    except diagnosis.NoSuchPodError:
        if job := jobs.find_job(dump, snapshot, pod, namespace):
            answer, pods = jobs.explain_job(snapshot, job, policy), job.pods
            answer |= line_of_job(snapshot, job.pods)
        elif not files and (refused := _uncreated(flags, pod, namespace)):
            answer, pods = refused, []
        else:
            raise
        render = explanation.render_job
    else:
        answer, render = diagnosis.explain(snapshot, entry, policy), explanation.render
        pods = [entry]
    pools, tolerated = (settings.pools, settings.tolerate_taints) if settings else ((), ())
    if said := scale_up(snapshot, pods, pools, tolerated):
        answer["scaleUp"] = said
    if snapshot.only_namespace and (said := noted_by_serve(pods)):
        answer["serveSays"] = said
    if form == "json":
        output.show_json(answer)
    else:
        output.show(render(answer))
    output.warn(explanation.own_warnings(answer))


def _uncreated(flags: dict[str, Any], name: str, namespace: str | None) -> dict[str, Any] | None:
    from gpuctl.diagnose.uncreated import explain_uncreated

    return sources.on_cluster(flags, lambda client: explain_uncreated(client, name, namespace))
