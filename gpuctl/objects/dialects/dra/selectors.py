"""Trying CEL selectors on a fleet's devices, once for each kind of device that they tell apart."""

import re
from collections.abc import Hashable, Iterable

from gpuctl.objects.dialects.dra.objects import Device, Unreadable

_NAME = r"""(?:\.(\w+)\b(?!\s*\()|\[['"](\w+)['"]\])"""
_DIRECT_READ = re.compile(
    rf"""\bdevice\.(?:driver\b|(?:attributes|capacity)\[['"][\w.-]+['"]\]{_NAME})"""
)


class Selectors:
    """Tries expressions on devices, and remembers the answers, which are slow to get."""

    def __init__(self) -> None:
        self._by_expression: dict[str, _Selector] = {}

    def select(self, expressions: Iterable[str], device: Device) -> bool:
        """Whether all of them hold for the device. Raises `Unreadable`."""
        for each in expressions:
            if each not in self._by_expression:
                self._by_expression[each] = _Selector(each)
            if not self._by_expression[each].selects(device):
                return False
        return True


class _Selector:
    def __init__(self, expression: str) -> None:
        from gpuctl.objects.dialects.dra.cel import Program  # most dumps have no selector

        self._program = Program(expression)
        self._answers: dict[Hashable, bool | Unreadable] = {}
        self._names: set[str] | None = None
        """The attributes and capacities that it reads; None if its text does not tell."""
        if "device" not in _DIRECT_READ.sub("", expression):
            self._names = {name for pair in _DIRECT_READ.findall(expression) for name in pair}

    def selects(self, device: Device) -> bool:
        key = self._seen_of(device)
        if key not in self._answers:
            try:
                self._answers[key] = self._program.selects(device)
            except Unreadable as error:
                self._answers[key] = error
        if isinstance(answer := self._answers[key], Unreadable):
            raise Unreadable(*answer.args)
        return answer

    def _seen_of(self, device: Device) -> Hashable:
        if self._names is None:
            return id(device)
        fields = (*device.attributes.items(), *device.capacity.items())
        return repr([each for each in fields if each[0].rpartition("/")[2] in self._names])
