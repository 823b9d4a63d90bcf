"""What `gpuctl` exports."""

import os
import warnings
from collections.abc import Mapping
from typing import Any

from gpuctl.core.allocator.placement import place as place
from gpuctl.core.ledger.ledger import Ledger as Ledger
from gpuctl.core.model.booking import Booking as Booking
from gpuctl.core.model.booking import Placement as Placement
from gpuctl.core.model.messages import describe as describe
from gpuctl.core.model.refusal import Refused as Refused
from gpuctl.core.model.request import Request as Request
from gpuctl.core.policies import Offer as Offer
from gpuctl.core.policies import Policy as Policy
from gpuctl.core.policies import make_policy as make_policy
from gpuctl.core.policies import register_policy as register_policy
from gpuctl.errors import InputError as InputError
from gpuctl.inputs.build import build
from gpuctl.inputs.dump import Dump, read_dump
from gpuctl.inputs.requests import Requests
from gpuctl.objects.dialects import Context
from gpuctl.objects.meta import typed
from gpuctl.objects.pods import Pod


def load(*paths: str | os.PathLike[str]) -> Ledger:
    """The nodes and bound pods of whatever `gpuctl simulate` reads. Doubts become warnings."""
    snapshot = build(read_dump(os.fspath(path) for path in paths))
    for warning in snapshot.warnings:
        warnings.warn(warning, stacklevel=2)
    return snapshot.ledger


def read_request(pod: Mapping[str, Any]) -> Request:
    """What a Pod, given as parsed JSON or YAML, asks for, in any dialect."""
    parsed = typed(dict(pod), Pod, "the pod")
    try:
        return Requests(Dump(), Context()).read(parsed)
    except InputError as error:
        raise InputError(f"{parsed.key}: {error}") from error
