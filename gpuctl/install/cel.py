"""The pieces from which webhooks' conditions and admission policies are written."""

import json
from collections.abc import Iterable, Iterator

from gpuctl.install.options import resource
from gpuctl.objects import names
from gpuctl.objects.meta import Json

API = "admissionregistration.k8s.io/v1"
NAMESPACE_NAME = "kubernetes.io/metadata.name"


def rule(operations: str, *resources: str, group: str = "") -> Json:
    return {
        "apiGroups": [group],
        "apiVersions": ["*"],
        "operations": operations.split(),
        "resources": list(resources),
    }


def outside(*namespaces: str) -> Json:
    """A term of a `namespaceSelector`."""
    return {"key": NAMESPACE_NAME, "operator": "NotIn", "values": list(namespaces)}


def strings(values: Iterable[str]) -> str:
    return json.dumps(list(values))


def starts_with(variable: str, prefixes: tuple[str, ...]) -> str:
    return f"{strings(prefixes)}.exists(p, {variable}.startsWith(p))"


def containers_of(pod: str) -> str:
    return f"({pod}.spec.?containers.orValue([]) + {pod}.spec.?initContainers.orValue([]))"


def asks_for(prefixes: tuple[str, ...]) -> str:
    """Whether any container names a resource that has one of these prefixes."""
    named = " || ".join(
        f"c.?resources.?{field}.orValue({{}}).exists(r, {starts_with('r', prefixes)})"
        for field in ("limits", "requests")
    )
    return f"{containers_of('object')}.exists(c, {named})"


def forbid(unless: str, message: str = "", *, worded_by: str = "") -> Json:
    """A validation. `worded_by` is an expression, for a message that names something."""
    words = {"messageExpression": worded_by} if worded_by else {"message": message}
    return {"expression": unless, **words, "reason": "Forbidden"}


def policy(
    name: str,
    rules: list[Json],
    condition: str,
    validations: list[Json],
    *,
    variables: dict[str, str] | None = None,
    namespaces: list[Json] | None = None,
    for_each: str = "",
    objects: list[Json] | None = None,
) -> Iterator[Json]:
    """A policy and its bindings.

    `namespaces` are the terms of a selector. With `for_each`, the policy is checked against every
    object of that kind of gpuctl's. `objects` are label selectors, any of which may match.
    """
    spec: Json = {"failurePolicy": "Fail", "matchConstraints": {"resourceRules": rules}}
    binding: Json = {"policyName": name, "validationActions": ["Deny"]}
    if namespaces:
        spec["matchConstraints"]["namespaceSelector"] = {"matchExpressions": namespaces}
    if for_each:
        # Only this check is lost while the API server does not know of the kind.
        spec["failurePolicy"] = "Ignore"
        spec["paramKind"] = {"apiVersion": names.API_VERSION, "kind": for_each}
        binding["paramRef"] = {"selector": {}, "parameterNotFoundAction": "Allow"}
    if condition:
        spec["matchConditions"] = [{"name": "caller", "expression": condition}]
    if variables:
        spec["variables"] = [{"name": key, "expression": text} for key, text in variables.items()]
    spec["validations"] = validations
    yield resource(f"{API}/ValidatingAdmissionPolicy", name, "admission", spec=spec)
    scopes = [{"matchResources": {"objectSelector": each}} for each in objects or ()]
    for number, scope in enumerate(scopes or [{}], 1):
        own = name if number == 1 else f"{name}-{number}"
        kind = f"{API}/ValidatingAdmissionPolicyBinding"
        yield resource(kind, own, "admission", spec=binding | scope)
