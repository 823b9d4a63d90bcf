"""The answer of `gpuctl explain`, as text."""

from gpuctl.objects.meta import Json
from gpuctl.report import grids, phrases
from gpuctl.report.terminal import table, wrap
from gpuctl.text import counted


def render(answer: Json) -> str:
    where = phrases.place(answer["where"]) if answer["where"] else ""
    reason = f" {answer['reason']}" if answer["reason"] else ""
    verdict = {
        "bound": f"is bound to {where}.{reason}",
        "placed": f"fits now, on {where}. If it still waits, check its schedulerName and events.",
        "pending": f"waits:{reason}",
        "invalid": f"is invalid:{reason}",
    }[answer["state"]]
    lines = wrap(f"{grids.key(answer)} {verdict}")
    if (nearest := answer["nearest"]) is None:
        return "\n".join(lines)

    card = f" GPU {nearest['index']}" if nearest["index"] is not None else ""
    card += f" ({nearest['model']})" if nearest["model"] else ""
    header = ("pod", "state", "GPU MiB", "compute", "CPU m")
    holders = [tuple(each.values()) for each in nearest["holders"]]
    lines += table(grids.Grid(f"Nearest: {nearest['node']}{card}, held by", header, holders))
    remedies = []
    for each in answer["smaller"]:
        limits = ", ".join(f"{name}: {value}" for name, value in (each["limits"] or {}).items())
        change = each["change"] + (f" ({limits})" if limits else "")
        remedies += wrap(f"- {change}: it then fits on {each['node']}", "  ")
    if moves := answer["moves"]:
        remedies += wrap(f"- move {counted(len(moves), 'pod')}: it then fits on {where}", "  ")
        for move in moves:
            route = f"from {phrases.place(move['from'])} to {phrases.place(move['to'])}"
            remedies += wrap(f"{move['pod']} {route}", "      ")
    none = ["No smaller request and no move of pods would make it fit."]
    return "\n".join(
        [*lines, "", *(["Any one of these would help:", *remedies] if remedies else none)]
    )
