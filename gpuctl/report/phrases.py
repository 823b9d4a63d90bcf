"""The sentences that the terminal report and the page share."""

from collections.abc import Iterable, Iterator

from gpuctl.objects.meta import Json
from gpuctl.text import counted

CAUSES = {
    "fragments": "in fragments",
    "host": "with no CPU or memory beside them",
    "model": "on cards that no pod accepts",
}

UNPROVEN = "The sharing is unproven: it goes by memory alone, as compute was not measured."


def headline(report: Json) -> str:
    summary = report["summary"]
    if replay := report.get("replay"):
        return (
            f"{counted(replay['started'], 'pod')} ran, {replay['waited']:,} of them after a wait; "
            f"{replay['neverStarted']:,} never started."
        )
    waiting = summary["placed"] + summary["pending"]
    if not waiting:
        first = "No pod is waiting"
    elif "policy" not in report:
        first = f"{counted(waiting, 'pod')} waiting"
    elif summary["pending"]:
        first = f"{summary['placed']:,} of {counted(waiting, 'waiting pod')} can be placed"
        first += f"; {summary['pending']:,} cannot"
    else:
        first = "Every waiting pod can be placed" + f" ({waiting:,})"
    doubted = sum(pod["state"] == "placed" and "unknown" in pod for pod in report["pods"])
    if doubted:
        first += f"; for {doubted:,} placed, only if rules that the input does not settle allow it"
    invalid = f", and {summary['invalid']:,} invalid" if summary["invalid"] else ""
    return f"{first}. {counted(summary['bound'], 'GPU pod')} bound{invalid}."


def _replay_costs(replay: Json) -> Iterator[str]:
    if "nodeHours" in replay:
        bought = counted(sum(pool["bought"] for pool in replay["pools"]), "node")
        yield (
            f"Pools: {replay['nodeHours']:,.1f} node-hours; {bought} bought, and at most "
            f"{replay['peakNodes']:,} at once."
        )
    if replay["evictions"] or "nodeHours" in replay:
        hours = replay["lostGpuHours"]
        lost = f", which lost {hours:,.1f} GPU-hours" if hours else ""
        yield f"{counted(replay['evictions'], 'eviction')}{lost}."
    if idle := replay.get("idle"):
        yield _idle_costs(idle)
    if idle := replay.get("against", {}).get("idle"):
        yield f"Under {replay['against']['file']}: {_idle_costs(idle)}"


def _idle_costs(idle: Json) -> str:
    freed, booked = idle["freedGpuHours"], idle["bookedGpuHours"]
    return (
        f"Idle pods gave way {counted(idle['evictions'], 'time')}, which freed {freed:,.1f} of "
        f"their {booked:,.1f} GPU-hours ({freed / (booked or 1):.1%}). That cost "
        f"{counted(idle['restarts'], 'restart')}, after a mean wait of "
        f"{duration(idle['meanWaitSeconds'])} and a longest of {duration(idle['maxWaitSeconds'])}."
    )


def findings(report: Json) -> list[str]:
    summary, lines = report["summary"], []
    described = any(not node.get("inferred") for node in report["nodes"])
    if replay := report.get("replay"):
        waits = replay["waitSeconds"]
        return [
            f"Wait: mean {duration(waits['mean'])}, median {duration(waits['p50'])}, "
            f"95th percentile {duration(waits['p95'])}, longest {duration(waits['max'])}.",
            f"Use over {duration(replay['spanSeconds'])}: mean {replay['meanGpusUsed']:,g} and "
            f"peak {replay['peakGpusUsed']:,g} of {counted(replay['gpus'], 'GPU')}.",
            *_replay_costs(replay),
        ]
    if not described:
        return [f"Their records and requests show {counted(summary['gpus'], 'card')} in use."]
    booked = f" ({summary['bookedGpus'] / summary['gpus']:.1%})" if summary["gpus"] else ""
    out = f", {summary['unavailableGpus']:,} out of service" if summary["unavailableGpus"] else ""
    lines.append(
        f"{counted(summary['gpus'], 'GPU')}: {summary['bookedGpus']:,g} booked{booked}, "
        f"{summary['emptyGpus']:,} empty{out}."
    )
    if summary["placed"] and summary["gpus"]:
        held = f"{summary['heldGpus']:,g} ({summary['heldGpus'] / summary['gpus']:.1%})"
        lines.append(f"Bound pods hold {held}; the rest is booked for pods that this run placed.")
    if (idle := summary["idleNodes"]) and summary["bound"]:
        left = summary["idleNodesAfterPlacing"]
        after = f", {left:,} after placing" if left != idle else ""
        lines.append(f"Idle, with no pod but DaemonSets: {counted(idle, 'GPU node')}{after}.")
    if summary["strandedGpus"]:
        parts = [f"{n:,g} {CAUSES[cause]}" for cause, n in summary["strandedBy"].items() if n]
        lines.append(f"Stranded: {summary['strandedGpus']:,g} GPUs; {', '.join(parts)}.")
    best = report["largestFit"]
    fits = [
        best["wholeCards"] and f"{counted(best['wholeCards'], 'whole card')} on one node",
        best["memoryMiB"] and f"{best['memoryMiB']:,} MiB on one card",
        not best["wholeCards"] and best["compute"] and f"{best['compute']} compute",
        best["migProfile"] and f"a {best['migProfile']} slice",
    ]
    lines.append(f"Largest request that fits now: {', or '.join(x for x in fits if x) or 'none'}.")
    return lines + savings(report)


def savings(report: Json) -> list[str]:
    lines = []
    if repack := report.get("repack"):
        resized = sum("heldBack" not in each for each in repack["resized"])
        sizing = f" after resizing {counted(resized, 'pod')}" if resized else ""
        more = "; the search was cut short, so more may be possible" if repack["cutShort"] else ""
        lines.append(
            f"Repacking{sizing} frees {repack['cardsFreed']:,} of "
            f"{counted(repack['cardsInUse'], 'card')} in use and "
            f"{counted(repack['nodesFreed'], 'node')}, "
            f"with {counted(len(repack['moves']), 'move')}{more}."
        )
        if any(each.get("unproven") for each in repack["resized"]):
            lines.append(UNPROVEN)
        lines += map(settled_by, repack.get("unknown", ()))
    return lines


def condition(rules: Iterable[str]) -> str:
    """What must follow "fits" where these rules could not be judged."""
    named = " and ".join(dict.fromkeys(rules))
    return f", if the rules on {named} allow it" if named else ""


def settled_by(unknown: Json) -> str:
    if not unknown["command"]:
        return f"Not followed: {unknown['rule']}. gpuctl places the pods as if it were not there."
    return f"Not known: {unknown['rule']}. The output of `{unknown['command']}` would settle it."


def duration(seconds: float) -> str:
    for unit, size_s in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size_s:
            return f"{seconds / size_s:.1f} {unit}"
    return f"{seconds:g} s"


def place(where: Json) -> str:
    gpus = ",".join(map(str, where["gpus"]))
    return f"{where['node']} GPU {gpus}" if gpus else where["node"]


def pod_place(pod: Json) -> str:
    gpus = sorted({d["index"] for d in pod["devices"] if d["index"] is not None})
    return place({"node": pod["node"], "gpus": gpus}) if pod["node"] else ""


def card_note(card: Json) -> str:
    if card.get("disabled"):
        return f"cordoned: {card['fault']}" if card.get("fault") else "cordoned"
    if card["healthy"] is False:
        return f"unhealthy: {card.get('fault', 'no reason given')}"
    if card.get("foreignMemoryMiB"):
        return f"{card['foreignMemoryMiB']:,} MiB held outside Kubernetes"
    return ""


def card_lines(node: Json, card: Json) -> list[str]:
    stranded = card["stranded"] and f"the rest is stranded {CAUSES[card['stranded']]}"
    lines = [
        f"{node['name']} GPU {card['index']}, {card['model'] or 'unknown model'}: "
        f"{memory(card)} MiB, {card['usedCompute']} compute",
        card_note(card) or node["unavailable"] or stranded,
        " ".join(card["pods"]),
    ]
    return list(filter(None, lines))


def memory(card: Json) -> str:
    used, size = (
        f"{n:,}" if n is not None else "?" for n in (card["usedMemoryMiB"], card["memoryMiB"])
    )
    return f"{used}/{size}"
