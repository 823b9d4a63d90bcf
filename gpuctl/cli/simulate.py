"""`gpuctl simulate`."""

from typing import Any

import click

from gpuctl.cli import output, safety, views, what_if
from gpuctl.cli.plugins import load_policy_plugins
from gpuctl.errors import InputError
from gpuctl.text import quoted


def _sizes(_: click.Context, __: click.Parameter, values: tuple[str, ...]) -> dict[str, int]:
    sizes = {}
    for value in values:
        name, _equals, size = value.rpartition("=")
        if not (name and size.isascii() and size.isdigit() and len(size) < 12):
            raise click.BadParameter(f"{quoted(value)} is not WORKLOAD=N; write such as ml/chat=4")
        sizes[name] = int(size)
    return sizes


@click.command()
@click.argument("files", metavar="FILE...", nargs=-1, type=click.Path(allow_dash=True))
@views.view_options
@click.option("--policy", metavar="NAME", help="lookahead (the default), binpack, spread or fgd.")
@click.option("--compare", is_flag=True, help="Show every policy side by side.")
@click.option(
    "--nodes",
    metavar="PRESET:COUNT",
    multiple=True,
    help="Add machines: a preset, such as 8xh100:2, a machine file, or like:NODE:COUNT.",
)
@what_if.adopt_option
@click.option(
    "--drain",
    metavar="NODE",
    multiple=True,
    help="Empty a node, or all that match KEY=VALUE, and place their pods again.",
)
@click.option(
    "--scale", metavar="WORKLOAD=N", multiple=True, callback=_sizes, help="Resize a workload."
)
@click.option(
    "--preempt", is_flag=True, help="Show whom waiting pods of high priority would evict."
)
@click.option(
    "--repack", is_flag=True, help="Show the cards and nodes that moving pods would free."
)
@click.option(
    "--usage",
    metavar="FILE",
    type=click.Path(allow_dash=True),
    help="Peak GPU memory by pod. Repack after sizing whole-card pods to it.",
)
@what_if.headroom_option
@safety.max_busy_option
@safety.allow_option
@click.option("--replay", is_flag=True, help="Follow a trace's creation and deletion times.")
@click.option(
    "--against",
    metavar="FILE",
    type=click.Path(),
    help="Replay under the GpuQueues of this file too, and compare each team's lot.",
)
@click.option(
    "--activity",
    metavar="FILE",
    type=click.Path(),
    help="Samples of each pod's use, so that --replay follows the queues' rules for idle pods.",
)
@click.option(
    "--node-start",
    "node_start_s",
    metavar="SECONDS",
    type=click.IntRange(0, 86400),
    default=300,
    help="How long a pool's new node takes in --replay.  [default: 300]",
)
@click.option("--topology", metavar="NODE", help="Print only the links between this node's cards.")
@click.option(
    "--config", metavar="FILE", type=click.Path(), help="Settings file, for its policy and pools."
)
def simulate(
    by: str, form: str, topology: str | None, config: str | None, node_start_s: int, **asked: Any
) -> None:
    """Rebuild the ledger from dumps, place what is waiting, and report.

    A FILE is the output of `kubectl get nodes,gpunodes,pods -A -o json`, any other JSON or YAML of
    nodes, pods and workloads, a trace CSV, an export of Slurm's sacct, a folder of these, or -
    for standard input.
    """
    from gpuctl.cli.sources import chosen_policy, serve_settings
    from gpuctl.simulator import main

    if not asked["files"] and not asked["nodes"]:
        raise click.UsageError("Give a FILE, such as the output of `kubectl get pods -A -o json`.")
    load_policy_plugins()
    asked["policy"] = chosen_policy(asked["policy"], config)
    if settings := serve_settings(config):
        asked["half_life_s"] = settings.fair_share_half_life_seconds
    if asked["replay"] and settings and settings.pools:
        from gpuctl.objects.pools import read_pools
        from gpuctl.simulator.autoscaling import Scaling

        moves = settings.max_disruptions_per_hour if settings.consolidate else 0
        asked["scaling"] = Scaling(read_pools(settings.pools), node_start_s, moves)
    report, snapshot = main.simulate(
        main.Question(**asked), lambda policy: lambda pods: output.with_progress(pods, policy)
    )
    if topology is not None and form not in ("json", "html"):
        _show_topology(report, topology)
        output.warn(report["warnings"])
    else:
        views.show_report(report, snapshot, by, form)


def _show_topology(report: dict[str, Any], name: str) -> None:
    from gpuctl.report import grids, terminal

    linked = {node["name"]: node for node in report["nodes"] if "links" in node}
    if name not in linked:
        fix = f"it has those of {', '.join(list(linked)[:8])}" if linked else "add its GpuNode"
        raise InputError(f"--topology {quoted(name)}: the input has no links of that node; {fix}")
    output.show("\n".join(terminal.table(grids.links(linked[name]))[1:]))
