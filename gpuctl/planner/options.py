"""What `gpuctl plan` is asked."""

from collections.abc import Sequence
from dataclasses import dataclass

from gpuctl.inputs.history.from_dumps import Folder
from gpuctl.inputs.history.prometheus import Prometheus
from gpuctl.inputs.prices.model import PriceList
from gpuctl.inputs.usage import MAX_BUSY_PERCENT, Span, Usage


@dataclass
class PlanOptions:
    prices: PriceList | None = None
    types: Sequence[str] = ()
    buy: bool = True
    waiting: bool = True
    allow: frozenset[str] = frozenset()
    further: bool = True
    adopt: Sequence[str] = ()
    usage: Usage | None = None
    headroom_percent: int = 20
    max_busy_percent: int = MAX_BUSY_PERCENT
    patches: str | None = None
    prometheus: Prometheus | None = None
    period: Span | None = None
    history: Folder | None = None
    survive: str | None = None
    spare_percent: int = 0
    max_moves: int | None = None
    effort: float = 1
    by: str = "namespace"
