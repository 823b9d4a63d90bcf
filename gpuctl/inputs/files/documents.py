"""From a file's text to Kubernetes objects, each still as JSON."""

import re
from collections.abc import Iterator

import msgspec
from msgspec import Raw, Struct

from gpuctl.errors import InputError
from gpuctl.files.json_text import shallow

DUMP_COMMAND = "kubectl get nodes,gpunodes,pods -A -o json"

_TABLE = re.compile(rb"\s*(NAMESPACE|NAME)( {2,}|\t)(?!CPU_MILLI)[A-Z]")
_DESCRIBED = re.compile(
    rb"\s*(.*kubectl describe.*\s+)?Name: +\S+\s+(Roles|Namespace|Labels|Priority): "
)
_MESSAGE = re.compile(
    rb"\s*((error:|Error from server|No resources found|Unable to connect|The connection).*)"
)
_JSON = re.compile(rb'[\s\[]*(\{\s*["}]|\]|\Z)')
_YAML_ONLY = re.compile(rb"\n\s*#|,[ \t\r]*\n\s*[\]}]")  # a comment, or a last comma
_TYPED_BYTES = 2**20  # nobody has edited more by hand
_SPACE = re.compile(rb"\s*")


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
_values = msgspec.json.Decoder(Raw).decode_lines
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
    if not _JSON.match(text) or b"\n---" in text or _YAML_ONLY.search(text, 0, _TYPED_BYTES):
        return _objects(_yaml(text, label), label, skipped)
    try:
        return _objects(_json(text, label), label, skipped)
    except (RecursionError, msgspec.DecodeError):
        text = shallow(text)
    try:
        return _objects(_json(text, label), label, skipped)
    except msgspec.DecodeError as error:
        raise _not_json(text, label, error) from error


def _objects(documents: list[tuple[str, Raw]], label: str, skipped: list[str] | None) -> list[Item]:
    if not documents:
        raise InputError(f"{label} holds no objects; check the command that wrote it")
    items = []
    for source, raw in documents:
        try:
            items += list(_items(source, raw))
        except _NoObject as error:
            if skipped is None:
                raise
            skipped.append(str(error))
    return items


def _json(text: bytes, label: str) -> list[tuple[str, Raw]]:
    """One document, JSON Lines, or documents one after another, each with where it begins."""
    values = _values(text)
    if len(values) == 1:
        return [(label, values[0])]
    documents, start, end, line = [], 0, 0, 1
    for raw in values:
        space = _SPACE.match(text, end)
        assert space is not None
        line += text.count(b"\n", start, space.end())
        start, end = space.end(), space.end() + len(raw)
        documents.append((f"{label}, line {line}", raw))
    return documents


def _not_json(text: bytes, label: str, error: msgspec.DecodeError) -> InputError:
    position, problem = len(text), "the JSON is cut off; save the file again"
    if found := re.fullmatch(r"JSON is malformed: (.*) \(byte ([0-9]+)\)", str(error)):
        position = int(found[2])
        problem = f"not valid JSON ({found[1]}); correct it there, or save the file again"
    line, column = text.count(b"\n", 0, position) + 1, position - text.rfind(b"\n", 0, position)
    return InputError(f"{label}, line {line}, column {column}: {problem}")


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
    """The objects in one document. A `PodList` passes its kind down, as its items have none."""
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
    is_builtin = api_version.rpartition("/")[0] in ("", "meta.k8s.io")
    if inner is not None:
        for number, each in enumerate(inner, 1):
            yield from _items(
                f"{source}, item {number}", each, api_version, kind.removesuffix("List")
            )
    elif kind == "Status" and head.message and is_builtin:
        said = bytes(head.message)[:160].decode(errors="replace")
        raise InputError(f"{source}: this is the API server's error {said}; fix that and try again")
    elif kind == "Table" and is_builtin:
        raise InputError(f"{source}: this is the API server's table form; use `{DUMP_COMMAND}`")
    elif kind := kind or _evident_kind(head):
        yield Item(source, api_version, kind, raw)
    else:
        raise _NoObject(f"{source}: the object has no kind; add one, or use `{DUMP_COMMAND}`")


def _evident_kind(head: _Head) -> str:
    """The kind of an item that `jq` has lifted out of a raw list, by its fields."""

    def keys(part: Raw) -> set[str]:
        try:
            return set(msgspec.json.decode(part, type=dict[str, Raw]))
        except (msgspec.DecodeError, UnicodeError):
            return set()

    if "containers" in keys(head.spec):
        return "Pod"
    return "Node" if keys(head.status) & {"allocatable", "nodeInfo"} else ""
