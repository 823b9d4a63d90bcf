"""From a file's text to Kubernetes objects, each still as JSON."""

import json
import re
from collections.abc import Iterator

import msgspec
from msgspec import Raw, Struct

from gpuctl.errors import InputError

DUMP_COMMAND = "kubectl get nodes,gpunodes,pods -A -o json"

_TABLE = re.compile(rb"\s*(NAMESPACE|NAME)( {2,}|\t)(?!CPU_MILLI)[A-Z]")
_DESCRIBED = re.compile(
    rb"\s*(.*kubectl describe.*\s+)?Name: +\S+\s+(Roles|Namespace|Labels|Priority): "
)
_MESSAGE = re.compile(
    rb"\s*((error:|Error from server|No resources found|Unable to connect|The connection).*)"
)
_JSON = re.compile(rb"\s*[\[{]")
_BETWEEN = re.compile(r"(?:\s|^---+\s*$)*", re.MULTILINE)
_FLOW_YAML_BYTES = 2**20


class Item(Struct, gc=False):
    """One Kubernetes object, not yet decoded."""

    source: str
    """The file, and the place in it."""
    api_version: str
    kind: str
    raw: Raw


class _Head(Struct, rename="camel", gc=False):
    api_version: str | None = None
    kind: str | None = None
    items: Raw = Raw()
    metadata: Raw = Raw()
    spec: Raw = Raw()
    status: Raw = Raw()
    message: Raw = Raw()


_head = msgspec.json.Decoder(_Head).decode
_array = msgspec.json.Decoder(list[Raw] | None).decode


class _NoObject(InputError):
    """A document that is well formed, but is no Kubernetes object."""


def is_kubectl_text(text: bytes) -> bool:
    """Whether it is what kubectl prints for people: a table, a description or an error."""
    return any(pattern.match(text) for pattern in (_TABLE, _DESCRIBED, _MESSAGE))


def read_items(text: bytes, label: str, skipped: list[str] | None = None) -> list[Item]:
    """The objects in JSON, JSON Lines or YAML, taken out of any lists.

    A document that is no Kubernetes object is an error, or else is noted in `skipped`.
    """
    if _TABLE.match(text):
        raise InputError(f"{label}, line 1: this is kubectl's table output; add `-o json` to it")
    if _DESCRIBED.match(text):
        raise InputError(
            f"{label}, line 1: this is the output of `kubectl describe`, which leaves out too "
            f"much; use `{DUMP_COMMAND}`"
        )
    if message := _MESSAGE.match(text):
        said = message[1][:120].decode(errors="replace").strip()
        raise InputError(f"{label}, line 1: kubectl wrote “{said}”; fix that and save it again")
    try:
        documents = _json_documents(text, label) if _JSON.match(text) else _yaml(text, label)
        items = []
        for source, raw in documents:
            try:
                items += list(_items(source, raw))
            except _NoObject as error:
                if skipped is None:
                    raise
                skipped.append(str(error))
    except RecursionError:
        raise InputError(
            f"{label}: nested deeper than JSON's limit of about 1,000 levels; flatten it"
        ) from None
    if not documents:
        raise InputError(f"{label} holds no objects; check the command that wrote it")
    return items


def _json_documents(text: bytes, label: str) -> list[tuple[str, Raw]]:
    try:
        return [(label, msgspec.json.decode(text, type=Raw))]
    except msgspec.DecodeError:
        pass
    try:
        return _joined_json(text.decode(), label)
    except json.JSONDecodeError as error:
        cut_off = not error.doc[error.pos :].strip() or error.msg.startswith("Unterminated")
        if not cut_off and (len(text) <= _FLOW_YAML_BYTES or b"\n---" in text):
            try:
                return _yaml(text, label)
            except InputError as other:
                if "limit" in str(other):
                    raise
        problem = "the JSON is cut off; save the file again"
        if not cut_off:
            problem = f"not valid JSON ({error.msg}); correct it there, or save the file again"
        raise InputError(
            f"{label}, line {error.lineno}, column {error.colno}: {problem}"
        ) from error


def _joined_json(text: str, label: str) -> list[tuple[str, Raw]]:
    """JSON Lines, or documents one after another. Only their ends are looked for here."""
    scanner = json.JSONDecoder(object_pairs_hook=len, parse_int=len)
    documents: list[tuple[str, Raw]] = []
    position, line = 0, 1
    while True:
        between = _BETWEEN.match(text, position)
        start = between.end() if between else position
        if start == len(text):
            return documents
        line += text.count("\n", position, start)
        _, position = scanner.raw_decode(text, start)
        documents.append((f"{label}, line {line}", Raw(text[start:position].encode())))
        line += text.count("\n", start, position)


def _yaml(text: bytes, label: str) -> list[tuple[str, Raw]]:
    from gpuctl.files.yaml_values import yaml_documents  # slow to load; JSON does not need it

    documents = []
    for line, value in yaml_documents(text, label):
        # kubectl writes keys in order, so a List that lost its end has items and no kind.
        is_list = isinstance(value, dict) and "items" in value and "apiVersion" in value
        if is_list and not str(value.get("kind")).endswith("List"):
            end = text.count(b"\n") + 1
            raise InputError(f"{label}, line {end}: the List is cut off; save the file again")
        documents.append((f"{label}, line {line}", Raw(msgspec.json.encode(value))))
    return documents


def _items(source: str, raw: Raw, api_version: str = "", kind: str = "") -> Iterator[Item]:
    """The items of a `PodList` have no kind of their own, so it is passed down."""
    try:
        if bytes(memoryview(raw)[:1]) == b"[":
            head, inner = _Head(), _array(raw)
        else:
            head = _head(raw)
            is_list = head.items and (head.kind or "List").endswith("List")
            inner = (_array(head.items) or []) if is_list else None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise _NoObject(
            f"{source}: not a Kubernetes object ({error}); give the output of `{DUMP_COMMAND}`"
        ) from error
    api_version, kind = head.api_version or api_version, head.kind or kind
    if inner is not None:
        for number, each in enumerate(inner, 1):
            yield from _items(
                f"{source}, item {number}", each, api_version, kind.removesuffix("List")
            )
    elif kind == "Status" and head.message:
        said = bytes(head.message)[:160].decode(errors="replace")
        raise InputError(f"{source}: this is the API server's error {said}; fix that and try again")
    elif kind == "Table":
        raise InputError(f"{source}: this is the API server's table form; use `{DUMP_COMMAND}`")
    elif kind := kind or _evident_kind(head):
        yield Item(source, api_version, kind, raw)
    else:
        raise _NoObject(f"{source}: the object has no kind; add one, or use `{DUMP_COMMAND}`")


def _evident_kind(head: _Head) -> str:
    """For items that `jq` has lifted out of a raw list."""

    def keys(part: Raw) -> set[str]:
        try:
            return set(msgspec.json.decode(part, type=dict[str, Raw]))
        except (msgspec.DecodeError, UnicodeError):
            return set()

    if "containers" in keys(head.spec):
        return "Pod"
    return "Node" if keys(head.status) & {"allocatable", "nodeInfo"} else ""
