"""The answer of `gpuctl explain`, as text."""

import re
from collections.abc import Iterator

from gpuctl.objects.meta import Json
from gpuctl.report import grids, phrases
from gpuctl.report.terminal import table, wrap
from gpuctl.text import counted, listed

_ABOUT_PODS = re.compile(r"[\w.-]+/[\w.-]+[,: ]")


def render(answer: Json) -> str:
    lines, said = wrap(f"{grids.key(answer)} {_verdict(answer)}"), answer["scheduler"]
    if said and not any(said["message"] in (answer[k] or "") for k in ("reason", "obstacle")):
        lines += wrap(f"Its scheduler says: {said['message']}")
    lines += [*_line(answer), *_from_serve(answer)]
    if nearest := answer["nearest"]:
        card = f" GPU {nearest['index']}" if nearest["index"] is not None else ""
        card += f" ({nearest['model']})" if nearest["model"] else ""
        header = ("pod", "state", "GPU MiB", "compute", "CPU m")
        holders = [tuple(each.values()) for each in nearest["holders"]]
        lines += table(grids.Grid(f"Nearest: {nearest['node']}{card}, held by", header, holders))
    if remedies := list(_remedies(answer)):
        title = "Any one of these would help:" if nearest else "If gpuctl serves the nodes:"
        lines += ["", title, *remedies]
    elif nearest:
        lines += ["", "No smaller request and no allowed move of pods would make it fit."]
    if answer["inTheWay"]:
        lines += ["", "It would fit without these pods, but they must stay:"]
        for each in answer["inTheWay"]:
            lines += wrap(f"- {each['pod']}: {each['reason']}", "  ")
    if unknown := answer.get("unknown"):
        lines += ["", *(line for each in unknown for line in wrap(phrases.settled_by(each)))]
    return "\n".join(lines)


def render_job(answer: Json) -> str:
    """For a group or a workload."""
    members, name = answer["members"], f"{answer['kind']} {grids.key(answer)}"
    pods, nodes = counted(members["bound"] + members["placed"], "pod"), listed(answer["nodes"], 6)
    reason = (answer["reason"] or "").removeprefix(f"waits for its group {grids.key(answer)}: ")
    rules = phrases.condition(each["rule"] for each in answer.get("unknown", ()))
    rest = f" The rest wait: {reason}" if members["pending"] else ""
    verdict = {
        "bound": f"is bound: {pods} on {nodes}.{rest}",
        "placed": f"fits now{rules}: {pods} on {nodes}.{rest}",
        "pending": f"waits: {reason}",
        "invalid": f"has invalid pods: {reason}",
    }[answer["state"]]
    unknown = (
        line for each in answer.get("unknown", ()) for line in wrap(phrases.settled_by(each))
    )
    return "\n".join([*wrap(f"{name} {verdict}"), *_line(answer), *_from_serve(answer), *unknown])


def own_warnings(answer: Json) -> list[str]:
    """Without those that are about other pods, unless such a pod closes a node to this one."""
    return [
        warning
        for warning in answer["warnings"]
        if not _ABOUT_PODS.match(warning)
        or re.search(rf"{re.escape(grids.key(answer))}[,: ]|takes no GPU pods", warning)
    ]


def _line(answer: Json) -> list[str]:
    if (line := answer.get("line")) is None:
        return []
    said = []
    if line["of"] > 1:
        place = f"number {line['place']:,}" if line["place"] else "far back"
        said.append(f"It is {place} in a line of {line['of']:,} for these cards.")
    if ahead := line["ahead"]:
        said.append(
            f"Next is {ahead['name']}, whose recent use for its weight is {ahead['figure']:g} "
            f"cards, against {ahead['ownFigure']:g} for {ahead['ownName']}."
        )
    if (wait_s := line["startsWithinSeconds"]) is not None:
        said.append(f"By the running pods' deadlines, it fits within {phrases.duration(wait_s)}.")
    return wrap(" ".join(said)) if said else []


def _from_serve(answer: Json) -> list[str]:
    said = answer.get("scaleUp")
    lines = wrap(answer["serveSays"]) if "serveSays" in answer else []
    return [*lines, *wrap(f"{said[0].upper()}{said[1:]}.")] if said else lines


def _verdict(answer: Json) -> str:
    where = phrases.place(answer["where"]) if answer["where"] else ""
    reason = f" {answer['reason']}" if answer["reason"] else ""
    if answer["state"] == "placed":
        rules = phrases.condition(each["rule"] for each in answer.get("unknown", ()))
        if answer["obstacle"]:
            return f"has room on {where}{rules}, but {answer['obstacle']}"
        return f"fits now, on {where}{rules}."
    return {
        "bound": f"is bound to {where}.{reason}",
        "pending": f"waits:{reason}".replace("waits: waits for", "waits for"),
        "invalid": f"is invalid:{reason}",
    }[answer["state"]]


def _remedies(answer: Json) -> Iterator[str]:
    for each in (*answer["mistakes"], *answer["smaller"]):
        limits = ", ".join(f"{name}: {value}" for name, value in (each.get("limits") or {}).items())
        change = each["change"] + (f" ({limits})" if limits else "")
        outcome = f": it then fits on {each['node']}" if each["node"] else ""
        yield from wrap(f"- {change}{outcome}", "  ")
    if moves := answer["moves"]:
        where = phrases.place(answer["where"])
        yield from wrap(f"- move {counted(len(moves), 'pod')}: it then fits on {where}", "  ")
        for move in moves:
            route = f"from {phrases.place(move['from'])} to {phrases.place(move['to'])}"
            yield from wrap(f"{move['pod']} {route}", "      ")
