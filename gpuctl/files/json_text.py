"""Making any JSON that the API server can return into JSON that msgspec can read.

The API server stores JSON nested up to 10,000 deep, and returns the opaque parameters of a claim
byte for byte, even half a surrogate pair. msgspec refuses both, also in a field that it skips, and
so one tenant's object would spoil a whole list.
"""

import re

from msgspec import Raw

KEPT_DEPTH = 64  # the deepest field that gpuctl reads is about 15 levels down, in a list
_ESCAPE = re.compile(
    rb"\\(?:\\|u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|(?P<lone>u[dD][89a-fA-F]\w\w))"
)


def shallow(body: bytes | Raw) -> bytes:
    """The same JSON with null for each value below 64 levels, and U+FFFD for what is no text."""
    import numpy as np  # slow to import, and most processes never get here

    text = bytes(body).decode(errors="replace").encode()
    text = _ESCAPE.sub(lambda match: rb"\ufffd" if match["lone"] else match[0], text)
    unescaped = np.frombuffer(text.replace(b"\\\\", b"__").replace(b'\\"', b"__"), np.uint8)
    step_of = np.zeros(256, np.int8)
    step_of[list(b"[{")], step_of[list(b"]}")] = 1, -1
    steps = step_of[unescaped]
    steps[np.logical_xor.accumulate(unescaped == ord('"'))] = 0  # brackets inside strings
    places = np.flatnonzero(steps)
    steps = steps[places]
    depths = np.cumsum(steps, dtype=np.int32)
    cuts = places[(steps > 0) & (depths == KEPT_DEPTH + 1)].tolist()
    resumes = (places[(steps < 0) & (depths == KEPT_DEPTH)] + 1).tolist()
    kept = zip([0, *resumes], [*cuts, len(text)], strict=False)  # a truncated body stays invalid
    return b"null".join(text[start:end] for start, end in kept)
