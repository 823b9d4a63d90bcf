"""Finding the fields of a pod that gpuctl has never seen, and that may bear on where it runs."""

import functools

import msgspec
from msgspec import Raw, Struct

from gpuctl.objects.allow_list import SCHEDULING_FIELDS, SPEC_FIELDS, unseen_fields
from gpuctl.objects.meta import Json


class _Pod(Struct):
    spec: dict[str, Raw] = {}


_DECODER = msgspec.json.Decoder(_Pod)


def in_text(pod: bytes | Raw) -> tuple[str, ...]:
    """As `unseen_fields`, without decoding the parts that cannot have any."""
    found: tuple[str, ...] = ()
    try:
        spec = _DECODER.decode(pod).spec
        for key in sorted(spec):
            if key not in _PLAIN:
                found += _in_field(key, bytes(spec[key]))
    except (msgspec.DecodeError, RecursionError, UnicodeError):
        pass
    return found


def in_template(template: Json) -> tuple[str, ...]:
    spec = template.get("spec")
    return unseen_fields(spec) if isinstance(spec, dict) else ()


_PLAIN = SPEC_FIELDS - SCHEDULING_FIELDS


@functools.lru_cache(maxsize=4096)
def _in_field(key: str, text: bytes) -> tuple[str, ...]:
    return unseen_fields({key: msgspec.json.decode(text)})
