"""Another vendor's DRA driver, whose one device sets the variable NIC."""

import json
from concurrent.futures import ThreadPoolExecutor

import grpc

from gpuctl.agent.dra import dra_pb2, registration_pb2
from tests.testbed import hosts
from tests.testbed.waiting import eventually

DRIVER, API = "nic.example.com", "/apis/resource.k8s.io/v1"


class NicDriver(grpc.GenericRpcHandler):
    """A pod gets the device through the ResourceClaimTemplate `nic`, or as `example.com/nic`."""

    def __init__(self, cluster, node):
        self._cluster, self._node, self._registered = cluster, node, False
        self._socket = cluster.kubelet_folder(node) / "plugins_registry/nic.sock"

    def __enter__(self):
        cluster, node = self._cluster, f"node-{self._node}"
        device = {"name": "one", "containerEdits": {"env": ["NIC=one"]}}
        spec = {"cdiVersion": "0.5.0", "kind": f"{DRIVER}/nic", "devices": [device]}
        hosts.write(cluster.root_of(self._node), "/run/cdi/nic.json", json.dumps(spec))
        self._server = grpc.server(ThreadPoolExecutor(4), [self])
        self._server.add_insecure_port(f"unix:{self._socket}")
        self._server.start()
        eventually(lambda: self._registered)
        pool = {"name": node, "generation": 1, "resourceSliceCount": 1}
        offer = {"driver": DRIVER, "nodeName": node, "pool": pool, "devices": [{"name": "one"}]}
        wish = {"devices": {"requests": [{"name": "nic", "exactly": {"deviceClassName": "nic"}}]}}
        own = {"cel": {"expression": f"device.driver == '{DRIVER}'"}}
        for path, body in {
            "resourceslices": offer,
            "deviceclasses": {"extendedResourceName": "example.com/nic", "selectors": [own]},
            "namespaces/default/resourceclaimtemplates": {"spec": wish},
        }.items():
            cluster.post(f"{API}/{path}", {"metadata": {"name": "nic"}, "spec": body})
        return self

    def __exit__(self, *_):
        self._server.stop(None).wait()
        for path in (
            "resourceslices",
            "deviceclasses",
            "namespaces/default/resourceclaimtemplates",
        ):
            self._cluster.delete(f"{API}/{path}/nic")

    def service(self, call):
        def answer(request, _):
            match call.method.rpartition("/")[2]:
                case "GetInfo":
                    versions = ["v1.DRAPlugin"]
                    return registration_pb2.PluginInfo(
                        type="DRAPlugin", name=DRIVER, supported_versions=versions
                    )
                case "NotifyRegistrationStatus":
                    self._registered = True
                    return registration_pb2.StatusResponse()
            uids = [each.uid for each in dra_pb2.Claims.FromString(request).claims]
            if call.method.endswith("/NodeUnprepareResources"):
                return dra_pb2.UnprepareResponse(claims={u: dra_pb2.Unprepared() for u in uids})
            device = dra_pb2.Device(device_name="one", cdi_device_ids=[f"{DRIVER}/nic=one"])
            prepared = dra_pb2.Prepared(devices=[device])
            return dra_pb2.PrepareResponse(claims=dict.fromkeys(uids, prepared))

        return grpc.unary_unary_rpc_method_handler(
            answer, response_serializer=lambda reply: reply.SerializeToString()
        )
