"""What each of the webhook's paths does, with what it must know of the cluster."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from gpuctl.config.serve import ServeSettings
from gpuctl.errors import RunError
from gpuctl.kube import paths
from gpuctl.kube.client import ApiError, Client
from gpuctl.objects import installation, visibility
from gpuctl.objects.meta import Object, typed
from gpuctl.objects.pods import Pod
from gpuctl.objects.pools import read_pools
from gpuctl.scheduling.state import ClusterState
from gpuctl.server.extender.backlog import Backlog
from gpuctl.server.webhook import mutation, schedulers, translation
from gpuctl.server.webhook.catalogue import Catalogue
from gpuctl.server.webhook.claims import admit_claims
from gpuctl.server.webhook.gating import gate
from gpuctl.server.webhook.members import check_member
from gpuctl.server.webhook.quotas import Quotas
from gpuctl.server.webhook.review import Admission, Step
from gpuctl.server.webhook.written_claims import WrittenClaims

_PATIENCE_S = 8.0  # the API server waits 10 s, and then says nothing of the cause


class Webhook:
    """Its `quotas` must be run beside it."""

    def __init__(self, settings: ServeSettings, client: Client, state: ClusterState) -> None:
        self._settings, self._client, self._state = settings, client, state
        self._catalogue = Catalogue(state.ledger, read_pools(settings.pools))
        self.quotas = Quotas(client, settings.namespace, self._catalogue.holdings)
        self._claims = WrittenClaims(client, state, self._catalogue)
        self._groups, self._backlog = state.groups, Backlog(state, settings.gate_after_pods)

    def steps(self) -> dict[str, Step]:
        return {
            installation.ADMIT_PATH: self._admit,
            installation.TRANSLATE_PATH: self._translate,
            installation.CLAIMS_PATH: self._read_claims,
            installation.HIDE_PATH: self._hide,
        }

    async def _admit(self, asked: Admission) -> list[str]:
        names_none = schedulers.take_back_choice(asked.object)
        warnings = mutation.admit(
            asked.object,
            self._catalogue.slice_mib(),
            taints=self._settings.tolerate_taints,
            runtime_class=self._settings.pod_runtime_class,
        )
        admit_claims(asked.object, self._settings.hand_off)
        pod = typed(asked.object, Pod, "the pod")
        if self._settings.pools and pod.names_gpuctl:
            mutation.hide_from_autoscaler(asked.object)
        namespace = asked.namespace or pod.namespace
        warnings += check_member(self._groups, namespace, pod)
        if pod.is_direct:
            warnings += schedulers.check_direct(asked.object, pod)
        elif names_none and pod.names_gpuctl:
            schedulers.choose_direct(asked.object, pod, namespace, self._settings, self._state)
        warnings += gate(asked.object, namespace, self._backlog)
        if pod.names_gpuctl:  # last, so that a pod which is refused above reserves nothing
            async with _in_time(namespace):
                await self.quotas.charge(namespace, asked.object, dry_run=asked.dry_run)
        else:
            with contextlib.suppress(
                ApiError, TimeoutError
            ):  # such a pod does not depend on gpuctl
                await self.quotas.check(namespace, asked.object)
        return warnings

    async def _read_claims(self, asked: Admission) -> list[str]:
        namespace = asked.namespace or typed(asked.object, Pod, "the pod").namespace
        return await self._claims.admit(asked.object, namespace)

    async def _hide(self, asked: Admission) -> list[str]:
        node_name = typed(asked.object, Pod, "the pod").spec.node_name
        visibility.hide(asked.object, asked.old_object, self._catalogue.offered_by(node_name))
        return []

    async def _translate(self, asked: Admission) -> list[str]:
        written = typed(asked.object, Pod, "the pod")
        name = asked.namespace or written.namespace
        async with _in_time(name):
            namespace = await self._client.find(paths.namespaces(name), Object) or Object()
            default_mib = translation.default_memory_mib(namespace.metadata)
            warnings = mutation.rewrite(asked.object, self._catalogue.models(), default_mib)
            mutation.adopt_member(asked.object)
            mutation.note_translation(asked.object, written)
            return warnings + await self._admit(asked)


@contextlib.asynccontextmanager
async def _in_time(namespace: str) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(_PATIENCE_S):
            yield
    except (ApiError, TimeoutError) as error:
        cause = str(error) or "the API server is slow"
        raise RunError(f"cannot check the quotas of {namespace}: {cause}; try again") from error
