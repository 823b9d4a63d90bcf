"""A relay between a real kubelet and an agent, so that a test can act between two calls."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import grpc

from gpuctl.agent.deviceplugin import deviceplugin_pb2 as pb
from gpuctl.agent.deviceplugin.plugin import SOCKET
from gpuctl.objects import names

_OPTIONS = [("grpc.default_authority", "localhost"), ("grpc.use_local_subchannel_pool", 1)]


class Relay(grpc.GenericRpcHandler):
    """Give the agent `folder` as its --kubelet-dir. The kubelet does not notice it restart."""

    def __init__(self, cluster, node):
        self.before_allocate = []
        """Each of the next calls first runs one of these, with its gRPC context."""
        self.folder, self._real = cluster.state / f"relay-{node}", cluster.kubelet_folder(node)
        if not self.folder.exists():
            (self.folder / "device-plugins").mkdir(parents=True)
            for shared in ("pod-resources", "device-plugins/kubelet_internal_checkpoint"):
                (self.folder / shared).symlink_to(self._real / shared)

    def __enter__(self):
        self._server = grpc.server(ThreadPoolExecutor(16), [self])
        self._server.add_insecure_port(f"unix:{self.folder}/device-plugins/kubelet.sock")
        self._server.add_insecure_port(f"unix:{self._real}/device-plugins/relay.sock")
        self._server.start()
        return self

    def __exit__(self, *_):
        self._server.stop(None).wait()

    def register(self):
        options = pb.Options(pre_start_required=True)
        request = pb.RegisterRequest(
            version="v1beta1", endpoint="relay.sock", resource_name=names.GPU, options=options
        )
        socket = f"unix:{self._real}/device-plugins/kubelet.sock"
        with grpc.insecure_channel(socket, _OPTIONS) as kubelet:
            kubelet.unary_unary("/v1beta1.Registration/Register")(request.SerializeToString())

    def service(self, call):
        def watch(request, context):
            while context.is_active():
                with self._agent() as agent, contextlib.suppress(grpc.RpcError):
                    lists = agent.unary_stream(call.method)(request, wait_for_ready=True)
                    if context.add_callback(lists.cancel):
                        yield from lists

        def forward(request, context):
            if call.method.endswith("/Register"):
                return b""
            if call.method.endswith("/Allocate") and self.before_allocate:
                self.before_allocate.pop(0)(context)
            with self._agent() as agent:
                return agent.unary_unary(call.method)(request, wait_for_ready=True, timeout=120)

        if call.method.endswith("/ListAndWatch"):
            return grpc.unary_stream_rpc_method_handler(watch)
        return grpc.unary_unary_rpc_method_handler(forward)

    def _agent(self):
        return grpc.insecure_channel(f"unix:{self.folder}/device-plugins/{SOCKET}", _OPTIONS)
