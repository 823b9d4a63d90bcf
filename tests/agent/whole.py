"""The whole agent in one process, on the virtual clock, between a fake API server and kubelet.

`tests/cluster` shows that a real kubelet behaves as this one does.
"""

import asyncio
import base64
import contextlib
import json
from unittest import mock

from gpuctl.agent import main
from gpuctl.agent.deviceplugin import podresources_pb2 as pb
from gpuctl.agent.gpu.cards import Cards
from gpuctl.config.agent import AgentSettings
from gpuctl.errors import RunError
from gpuctl.kube import paths
from gpuctl.kube.decoding import decode_page
from gpuctl.objects.pods import Pod
from tests.agent.rigs import EmulatedRig, InlineWorkers
from tests.fake_api import PODS, FakeApi
from tests.testbed import specs
from tests.virtual_time import running

NODE = "node-1"
_WATCHED = ("nodes", "gpunodes", "pods", "gpupods")


class WatchedApi(FakeApi):
    """It also lists and streams what the agent watches."""

    def __init__(self):
        super().__init__()
        self._streams = {plural: asyncio.Queue() for plural in _WATCHED}

    async def lines(self, path, *_):
        yield b""
        while True:
            yield await self._streams[path.rpartition("/")[2]].get()

    def _tell(self, collection, raw, *, gone):
        if stream := self._streams.get(collection.rpartition("/")[2]):
            event = {"type": "DELETED" if gone else "MODIFIED", "object": raw}
            stream.put_nowait(json.dumps(event).encode())

    def _answer(self, method, path, body):
        if method == "GET" and (plural := path.rpartition("/")[2]) in _WATCHED:
            found = [each for at, each in self.objects.items() if at.split("/")[-2] == plural]
            return {"metadata": {"resourceVersion": str(self.version)}, "items": found}
        return super()._answer(method, path, body)


class FakeKubelet:
    """Stands for the plugin's socket, the kubelet's `/pods`, PodResources and the checkpoint."""

    def __init__(self, api, folder):
        self.streams, self.slots, self.problem, self.entries = 1, {}, "", {}
        self.offered = pb.Allocatable()
        self._api, self.checkpoint = api, folder / "device-plugins/kubelet_internal_checkpoint"
        self.checkpoint.parent.mkdir(parents=True)

    def plugin(self, _folder, handlers):
        self.handlers = handlers
        return self

    def advertise(self, ids, *, healthy):
        self.slots = dict.fromkeys(ids, healthy)

    async def run(self):
        self.streams = 1
        try:
            await asyncio.Event().wait()
        finally:
            self.streams = 0

    async def pods(self):
        return decode_page(await self._api.request("GET", paths.pods()), Pod).items

    async def pod_resources(self, _folder):
        if self.problem:
            raise RunError(self.problem)
        return self.offered, pb.PodList()

    async def allocate(self, uid, container):
        reply = await self.handlers.allocate(1)
        self.entries[uid, container] = {
            "PodUID": uid,
            "ContainerName": container,
            "ResourceName": "gpuctl.io/gpu",
            "DeviceIDs": {"-1": [f"slot-{uid}"]},
            "AllocResp": base64.b64encode(reply.SerializeToString()).decode(),
        }
        data = {"PodDeviceEntries": list(self.entries.values())}
        self.checkpoint.write_text(json.dumps({"Data": data}))
        return reply


class FakeDraPlugin:
    """Stands for the two sockets. A test calls `handlers` as the kubelet would."""

    problem = ""

    def __call__(self, _settings, handlers):
        self.handlers = handlers
        return self

    async def run(self):
        self.handlers.registered = not self.problem
        await asyncio.Event().wait()


class Node:
    """One node. `async with node.agent():` runs an agent on it, and may be repeated."""

    def __init__(self, folder, preset="4xt4", **settings):
        self.api, self.rig, self.host = WatchedApi(), EmulatedRig(folder, preset), folder / "host"
        self.kubelet, self.runtime = FakeKubelet(self.api, folder / "kubelet"), None
        self.dra, self.cdi = FakeDraPlugin(), folder / "cdi"
        self.state, self.cgroups = folder / "state", folder / "cgroup"
        self.settings = AgentSettings(
            node_name=NODE,
            state_dir=str(self.state),
            kubelet_dir=str(folder / "kubelet"),
            cgroup_root=str(self.cgroups),
            host_root=str(self.host),
            cdi_dirs=("/run/cdi", str(self.cdi)),
            **{"emulate": preset} | settings,
        )
        self.api.store(paths.nodes(), {"metadata": {"name": NODE}})
        self.api.store(paths.namespaces(), {"metadata": {"name": "default"}})

    @contextlib.asynccontextmanager
    async def agent(self):
        async def ask_runtime(*_):
            return self.runtime

        self.driver = driver = self.rig.driver()
        workers = InlineWorkers()
        cards = Cards(self.settings, driver, workers)
        await cards.open()
        with mock.patch.multiple(
            main,
            DevicePlugin=self.kubelet.plugin,
            DraPlugin=self.dra,
            KubeletApi=lambda *_: self.kubelet,
            pod_resources=self.kubelet.pod_resources,
            ask_runtime=ask_runtime,
        ):
            agent = main.Agent(self.settings, self.api, driver, workers, cards)
        async with running(agent.run()):
            await asyncio.sleep(3)
            yield agent

    def bind(self, name, *, card=0, mig=None, memory_mib=1024, compute=0, claim="", **written):
        """A pod with one GPU container and its record. Its UID is its name."""
        device = {"uuid": self.rig.uuids[card], "memoryMiB": memory_mib, "compute": compute}
        device |= {"mig": mig} if mig else {}
        record = {"version": 1, "podUID": name, "node": NODE, "containers": {"main": [device]}}
        annotations = {"gpuctl.io/allocation": json.dumps(record), **written.pop("annotations", {})}
        pod = specs.pod(name, annotations=annotations, nodeName=NODE, **written)
        pod["metadata"]["uid"] = name
        return self.api.create_pod(specs.with_claim(pod, claim) if claim else pod)

    def claim(self, pod, results=({"driver": "gpuctl.io"},)):
        """Allocate a claim for the pod of that name. Returns the claim's name, which is its UID."""
        name = f"gpuctl-{pod.encode().hex():0>20}"
        owner = {"kind": "Pod", "name": pod, "uid": pod, "controller": True}
        request = {"name": "main", "exactly": {"deviceClassName": "gpuctl.io"}}
        allocation = {"devices": {"results": list(results)}}
        claim = {
            "metadata": {"name": name, "uid": name, "ownerReferences": [owner]},
            "spec": {"devices": {"requests": [request]}},
            "status": {"allocation": allocation, "reservedFor": [{"uid": pod}]},
        }
        self.api.store(paths.resource_claims("default"), claim)
        return name

    async def prepare(self, name, **written):
        """Bind a pod that has a claim, and ask for that. Returns what its container would get."""
        self.bind(name, claim=(claim := self.claim(name)), **written)
        answer = await self.dra.handlers.prepare("default", claim, claim)
        assert {r: e.cdi_device for r, e in answer.items()} == {
            "main": f"gpuctl.io/claim={name}-main"
        }
        return self.edits(name)

    def edits(self, name):
        """Those of the pod's CDI spec, with `env` as a mapping. None if there is no spec."""
        if not (path := self.cdi / f"gpuctl.io-claim-{name}.json").exists():
            return None
        (device,) = json.loads(path.read_text())["devices"]
        edits = device["containerEdits"]
        return edits | {"env": dict(each.split("=", 1) for each in edits["env"])}

    async def run(self, name, **written):
        """Bind, admit and start a pod. Returns the reply to `Allocate`."""
        self.bind(name, **written)
        reply = await self.kubelet.allocate(name, "main")
        self.start(name)
        await asyncio.sleep(2)
        return reply

    def start(self, name):
        main = {"name": "main", "containerID": f"containerd://id-{name}", "state": {"running": {}}}
        status = {"phase": "Running", "startTime": "2026-01-01T00:00:00Z"}
        self.api.change(f"{PODS}/{name}", {"status": status | {"containerStatuses": [main]}})

    def status(self):
        return self.api.objects[paths.gpunodes(NODE)]["status"]

    def faults(self):
        return [card.get("fault", "") for card in self.status()["devices"]]

    def gpupod(self, name):
        return self.api.objects.get(paths.gpupods("default", name), {}).get("status")

    def slices(self, card=0):
        """What the card holds, whatever the agent believes."""
        return self.rig.driver().instances(self.rig.uuids[card])
