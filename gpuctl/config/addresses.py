"""The HOST:PORT addresses that the programs listen on."""

import contextlib
import ipaddress
from collections.abc import Mapping
from itertools import combinations

from gpuctl.errors import InputError

EVERY_INTERFACE = ("", "0.0.0.0", "::")


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not port.isdecimal() or int(port) > 65535:
        raise InputError(f"{address} has no valid port; write HOST:PORT with a port up to 65535")
    return host.strip("[]"), int(port)


def require_loopback(address: str) -> None:
    """Refuse to offer the extender, which has no authentication, to the network."""
    host, port = split_address(address)
    with contextlib.suppress(ValueError):
        if host == "localhost" or ipaddress.ip_address(host).is_loopback:
            return
    raise InputError(
        f"--listen {address} would let anyone on the network bind pods; use 127.0.0.1:{port}, "
        "and --metrics-listen for probes and metrics"
    )


def require_distinct(addresses: Mapping[str, str]) -> None:
    """Refuse addresses, given by name, that could not all be open at once. Empty ones are off."""
    opened = {name: split_address(address) for name, address in addresses.items() if address}
    for (first, (host, port)), (second, (other, other_port)) in combinations(opened.items(), 2):
        overlap = host == other or host in EVERY_INTERFACE or other in EVERY_INTERFACE
        if overlap and port == other_port != 0:
            raise InputError(f"{first} and {second} both use port {port}; move one of them")
