"""Placement policies, by name."""

import functools
from collections.abc import Sequence

from msgspec.structs import replace

from gpuctl.core.ledger.ledger import Ledger
from gpuctl.core.model.request import Request, Shape
from gpuctl.core.policies.base import Offer, Policy
from gpuctl.core.policies.binpack import Binpack
from gpuctl.core.policies.fgd import Fgd
from gpuctl.core.policies.lookahead.policy import Lookahead
from gpuctl.core.policies.spread import Spread
from gpuctl.errors import InputError
from gpuctl.text import quoted

__all__ = [
    "DEFAULT_POLICY",
    "Offer",
    "Policies",
    "Policy",
    "make_policy",
    "policy_names",
    "register_policy",
]

DEFAULT_POLICY = Lookahead.name
_registered: dict[str, type[Policy]] = {p.name: p for p in (Lookahead, Binpack, Spread, Fgd)}


def register_policy(policy: type[Policy]) -> type[Policy]:
    """Make a policy available under its `name`. Works as a class decorator."""
    if _registered.setdefault(policy.name, policy) is not policy:
        raise InputError(
            f"a policy named {quoted(policy.name)} exists already; choose another name"
        )
    return policy


def policy_names() -> list[str]:
    return list(_registered)


def make_policy(name: str = DEFAULT_POLICY) -> Policy:
    """A new instance of the named policy, which has learnt nothing."""
    if name not in _registered:
        raise InputError(f"there is no policy {quoted(name)}; use one of {', '.join(_registered)}")
    return _registered[name]()


class Policies:
    """The instances that serve one ledger: the default, and those that pods name."""

    def __init__(self, default: str = DEFAULT_POLICY) -> None:
        self.default = make_policy(default)
        self._instances = {default: self.default}

    def for_request(self, request: Request) -> Policy:
        if request.policy is None:
            return self.default
        if request.policy not in self._instances:
            self._instances[request.policy] = make_policy(request.policy)
        return self._instances[request.policy]

    def observe(self, ledger: Ledger, request: Request) -> None:
        if request.policy is not None:
            self.for_request(request)
        request = _as_demand(request)
        for policy in self._instances.values():
            policy.observe(ledger, request)

    def foresee(self, requests: Sequence[Request]) -> None:
        """Show the whole workload to the policies that are defined with it in view."""
        for request in requests:
            if request.policy is not None:
                self.for_request(request)
        for policy in self._instances.values():
            if type(policy).foresee is not Policy.foresee:
                policy.foresee(list(map(_as_demand, requests)))


def _as_demand(request: Request) -> Request:
    """The request as policies learn from it: with a claim, as later pods will have one."""
    shape = request.shape
    return replace(request, shape=_with_claim(shape)) if shape.cards.no_claim else request


@functools.lru_cache(maxsize=4096)
def _with_claim(shape: Shape) -> Shape:
    return replace(shape, cards=replace(shape.cards, no_claim=False))
