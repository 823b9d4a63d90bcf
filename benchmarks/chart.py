"""The chart in `docs/packing.rst`."""

_LEFT, _PANEL, _ROW, _TOP = 110, 150, 22, 56


def unallocated(allocated_by_policy, traces):
    """A panel for each trace and a bar for each policy. The last policy is highlighted."""
    names = sorted(allocated_by_policy, key=lambda name: sum(allocated_by_policy[name]))
    most = 100 - min(min(values) for values in allocated_by_policy.values())
    width, height = _LEFT + _PANEL * len(traces), _TOP + _ROW * len(names) + 6
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" '
        f'width="{width}" font-family="sans-serif" font-size="12">',
        f'<rect width="{width}" height="{height}" fill="white"/>',
        '<text x="8" y="20" font-size="14" font-weight="bold">'
        "GPUs left unallocated, in percent (less is better)</text>",
    ]
    for column, trace in enumerate(traces):
        parts.append(f'<text x="{_LEFT + column * _PANEL}" y="{_TOP - 10}">{trace}</text>')
    for row, name in enumerate(names):
        top, ours = _TOP + row * _ROW, name == list(allocated_by_policy)[-1]
        parts.append(f'<text x="8" y="{top + 12}">{name}</text>')
        for column, allocated in enumerate(allocated_by_policy[name]):
            left, length = _LEFT + column * _PANEL, (100 - allocated) / most * (_PANEL - 42)
            parts.append(
                f'<rect x="{left}" y="{top}" width="{length:.1f}" height="16" '
                f'fill="{"#1f6fc5" if ours else "#b4bcc8"}"/>'
                f'<text x="{left + length + 4:.1f}" y="{top + 12}">{100 - allocated:.1f}</text>'
            )
    return "\n".join([*parts, "</svg>\n"])
