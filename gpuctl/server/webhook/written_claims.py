"""Reading the claims that a new pod's author has written, and giving it the limits they stand for.

It sees every pod that has a claim, and most of those are other drivers'. So a claim that cannot be
read now refuses nothing.
"""

import asyncio

from gpuctl.errors import InputError, RunError
from gpuctl.kube import paths
from gpuctl.kube.client import ApiError, Client
from gpuctl.objects import names
from gpuctl.objects.dialects.dra import own_class
from gpuctl.objects.dialects.dra.objects import Claim
from gpuctl.objects.meta import Json, Loose, typed
from gpuctl.objects.pods import Pod, PodClaim
from gpuctl.objects.resource_claims import is_gpuctls
from gpuctl.scheduling.state import ClusterState
from gpuctl.server.dra_features import DraFeatures
from gpuctl.server.webhook.catalogue import Catalogue
from gpuctl.server.webhook.mutation import containers

_READ_S = 4.0


class WrittenClaims:
    def __init__(self, client: Client, state: ClusterState, catalogue: Catalogue) -> None:
        self._client, self._state, self._catalogue = client, state, catalogue
        self._features = DraFeatures(client)

    async def admit(self, pod: Json, namespace: str) -> list[str]:
        """Returns warnings for the pod's author. Raises `InputError` to refuse it."""
        parsed, warnings, own = typed(pod, Pod, "the pod"), [], {}
        entries = [each for each in parsed.spec.resource_claims if not is_gpuctls(each)]
        found = await asyncio.gather(*(self._read(namespace, each) for each in entries))
        for entry, stored in zip(entries, found, strict=True):
            if isinstance(stored, str):
                warnings.append(
                    f"{stored}; if it is of the class {names.GROUP}, the pod will not start "
                    "until you create it again"
                )
            elif own_class.is_own(claim := _spec_of(entry, stored)):
                self._check_unshared(namespace, entry, stored)
                own[entry.name] = claim
        if own:
            await self._require_capacity()
            _write(pod, own_class.limits_for(parsed, own, self._catalogue.kinds()))
        elif not warnings:
            pod.get("metadata", {}).get("annotations", {}).pop(names.CLAIMS, None)
        return warnings

    async def _read(self, namespace: str, entry: PodClaim) -> Loose | str:
        """The claim or its template, or else why not."""
        kind, name = "ResourceClaim", entry.resource_claim_name
        path = paths.resource_claims(namespace, name)
        if not name:
            kind, name = "ResourceClaimTemplate", entry.resource_claim_template_name
            path = paths.claim_templates(namespace, name)
        try:
            found = await self._client.find(path, Loose, _READ_S) if name else None
        except ApiError:
            return f"gpuctl cannot read the {kind} {name} now"
        return found or f"the {kind} {name} does not exist yet"

    async def _require_capacity(self) -> None:
        try:
            features = await self._features.get()
        except ApiError as error:
            raise RunError(f"cannot tell whether claims can be served: {error}") from error
        if not features.has_capacity:
            raise InputError(
                f"a claim of the class {names.GROUP} needs the feature DRAConsumableCapacity, "
                f"which is on from Kubernetes 1.36; ask with limits such as {names.MEMORY}"
            )

    def _check_unshared(self, namespace: str, entry: PodClaim, claim: Loose) -> None:
        """A pod that is being deleted may be followed. The new one waits until it has gone."""
        state, name = self._state, entry.resource_claim_name
        if not name:
            return
        users = [state.pods.get(each.get("uid")) for each in claim.status.get("reservedFor") or ()]
        users += [
            pod
            for pod in state.unrecorded.values()
            if pod.namespace == namespace and pod.manifest and not pod.bound
            if any(each.resource_claim_name == name for each in pod.manifest.spec.resource_claims)
        ]
        is_made_for_a_pod = any(each.kind == "Pod" for each in claim.metadata.owner_references)
        if is_made_for_a_pod or any(pod and not pod.terminating for pod in users):
            raise InputError(own_class.SHARED.format(name))


def _spec_of(entry: PodClaim, stored: Loose) -> Claim:
    spec = stored.spec if entry.resource_claim_name else stored.spec.get("spec") or {}
    return typed(spec, Claim, f"the claim {entry.name}")


def _write(pod: Json, limits: own_class.Limits) -> None:
    for container in containers(pod):
        for field in ("limits", "requests") if container["name"] in limits.by_container else ():
            amounts = container["resources"].get(field) or {}
            kept = {name: each for name, each in amounts.items() if name not in names.RESOURCES}
            container["resources"][field] = kept | limits.by_container[container["name"]]
    pod.setdefault("metadata", {}).setdefault("annotations", {}).update(limits.annotations)
