"""A price list, whichever files it came from."""

import re
from dataclasses import dataclass, field
from datetime import date
from unicodedata import normalize

from msgspec import Struct

HOURS_A_MONTH, HOURS_A_YEAR = 730, 8760
MAX_FILE_BYTES = 2**29
"""One region of AWS's price list fits. All regions in one file are over ten times as large."""


class Hardware(Struct, frozen=True):
    """What a catalog says that a type has. 0 is unknown, or none."""

    cpus: float = 0
    memory_gib: float = 0
    model: str = ""
    cards: float = 0
    arch: str = ""


class Row(Struct, frozen=True, kw_only=True, cache_hash=True):
    """One price, for an hour."""

    type: str
    hourly: float
    capacity_type: str = ""
    """Blank for any. So are the region and the zone."""
    region: str = ""
    zone: str = ""
    max_nodes: int | None = None
    committed_nodes: int | None = None
    until: date | None = None
    """The day on which the commitment ends."""
    hardware: Hardware | None = None
    listed: bool = False
    """It is from a provider's catalog, and so says what could be had and not what was agreed."""
    attached: bool = False
    """It prices cards alone, which come on top of their host's price."""
    match: tuple[str, str] | None = None
    """A field of a Node and its value, where the row is for such nodes and not for a type."""
    place: str = ""
    """The file and the line."""


@dataclass
class PriceList:
    label: str
    currency: str = ""
    rows: list[Row] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def spelling(name: str) -> str:
    """Equal for the ways in which people type one name."""
    return re.sub(r"[\s_-]", "", normalize("NFKC", name).casefold()).replace("\u00d7", "x")
