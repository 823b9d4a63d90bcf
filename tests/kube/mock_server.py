"""An API server and an HTTP proxy on loopback that record what they are sent, and their PKI."""

import base64
import contextlib
import json
import selectors
import socket
import ssl
import threading
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from ipaddress import ip_address

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

NODE = {"kind": "Node", "apiVersion": "v1", "metadata": {"name": "n", "resourceVersion": "1"}}


class Certificate:
    """Self-signed without an `issuer`."""

    def __init__(self, name, issuer=None, *, ca=False):
        self.private = ec.generate_private_key(ec.SECP256R1())
        self.subject = x509.Name.from_rfc4514_string(f"CN={name}")
        issuer, now = issuer or self, datetime.now(UTC)
        hosts = [x509.IPAddress(ip_address("127.0.0.1")), x509.DNSName("api.cluster.test")]
        made = (
            x509.CertificateBuilder(issuer.subject, self.subject, self.private.public_key(), 1)
            .not_valid_before(now - timedelta(hours=1))
            .not_valid_after(now + timedelta(days=1))
            .add_extension(x509.BasicConstraints(ca, None), critical=True)
            .add_extension(x509.SubjectAlternativeName(hosts), critical=False)
            .sign(issuer.private, hashes.SHA256())
        )
        pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
        self.pem = made.public_bytes(pem).decode()
        self.key = self.private.private_bytes(
            pem, serialization.PrivateFormat.PKCS8, plain
        ).decode()


def encoded(text):
    return base64.b64encode(text.encode()).decode()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        call = {"method": self.command, "path": self.path.partition("?")[0]}
        for name, value in self.headers.items():
            if name.lower().startswith(("authorization", "impersonate-")):
                call.setdefault(name.lower(), []).append(value)
        if peer := self.connection.getpeercert():
            call["certificate"] = peer["subject"][0][0][1]
        self.server.calls.append(call)
        status, headers = self.server.replies.pop(0) if self.server.replies else (200, {})
        body = json.dumps(NODE if status == 200 else {"message": "not now"}).encode()
        self.send_response(status)
        for name, value in {**headers, "Content-Type": "application/json"}.items():
            self.send_header(name, value)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body)

    do_PATCH = do_POST = do_GET

    def do_CONNECT(self):
        """Whatever the name, the tunnel leads to that port of loopback."""
        self.server.calls.append(self.path)
        far = socket.create_connection(("127.0.0.1", int(self.path.rpartition(":")[2])))
        self.send_response(200)
        self.end_headers()
        with far, selectors.DefaultSelector() as waiting, contextlib.suppress(OSError):
            waiting.register(far, selectors.EVENT_READ, self.connection)
            waiting.register(self.connection, selectors.EVENT_READ, far)
            while data := (ready := waiting.select()[0][0]).fileobj.recv(65536):
                ready.data.sendall(data)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def mock_server(folder=None, ca=None):
    """With a `ca`, an API server, and else a proxy. `replies` are (status, headers) to use up."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.calls, server.replies = [], []
        server.url = f"{'https' if ca else 'http'}://127.0.0.1:{server.server_port}"
        if ca:
            own, file = Certificate("server", ca), folder / "server.pem"
            file.write_text(own.pem + own.key)
            tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            tls.load_cert_chain(file)
            tls.load_verify_locations(cadata=ca.pem)
            tls.verify_mode, tls.verify_flags = ssl.CERT_OPTIONAL, ssl.VERIFY_X509_PARTIAL_CHAIN
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()
