"""A real mutating webhook for the pods of one test's namespace."""

import base64
import json
import ssl
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.waiting import until

_PROBE = "webhook-probe"


class Webhook:
    """A context manager. It admits every pod unchanged until it is told otherwise."""

    def __init__(self, cluster, folder):
        self.refusals = 0
        """How many of the next creates it denies with a 400. May be `math.inf`."""
        self.patches = []
        """The JSON patch that it applies to each pod."""
        self._cluster, self._lock = cluster, threading.Lock()
        key, self._certificate = folder / "webhook.key", folder / "webhook.crt"
        request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=webhook"
        files = ["-keyout", key, "-out", self._certificate, "-addext", "subjectAltName=IP:127.0.0.1"]
        subprocess.run([*request.split(), *files], check=True, capture_output=True)
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(self._certificate, key)
        # The tests and the API server share a network namespace, and so its loopback.
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self._server.review = self._review

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=[0.05], daemon=True).start()
        namespace = self._cluster.namespace
        hook = {
            "name": "pods.test.arraynode.dev",
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
            "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": namespace}},
            "rules": [
                {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods"]}
            ],
            "clientConfig": {
                "url": f"https://127.0.0.1:{self._server.server_port}/",
                "caBundle": base64.b64encode(self._certificate.read_bytes()).decode(),
            },
        }
        kind = {"apiVersion": "admissionregistration.k8s.io/v1", "kind": "MutatingWebhookConfiguration"}
        self._cluster.apply({**kind, "metadata": {"name": namespace}, "webhooks": [hook]})
        until(self._is_in_force)
        return self

    def __exit__(self, *_):
        self._cluster.kubectl("delete", "mutatingwebhookconfiguration", self._cluster.namespace)
        self._server.shutdown()
        self._server.server_close()

    def inject(self, name, script, *, kind="plain", first=False):
        """Add a busybox container to each pod. `kind` is plain, init or native."""
        container = {"name": name, "image": self._cluster.busybox_image, "command": ["sh", "-c", script]}
        container |= {"restartPolicy": "Always"} if kind == "native" else {}
        group = "containers" if kind == "plain" else "initContainers"
        self.patches.append({"op": "add", "path": f"/spec/{group}/{0 if first else '-'}", "value": container})

    def _is_in_force(self):
        return "seen-by-webhook" in self._cluster.kubectl(
            "run", _PROBE, "--image=none", "--dry-run=server", "--output=json"
        )

    def _review(self, pod):
        if pod["metadata"].get("name") == _PROBE:
            return _patched([{"op": "add", "path": "/metadata/labels/seen-by-webhook", "value": "yes"}])
        with self._lock:
            if self.refusals > 0:
                self.refusals -= 1
                return {"allowed": False, "status": {"code": 400, "message": "the injector is not ready"}}
        inits = {"op": "add", "path": "/spec/initContainers", "value": pod["spec"].get("initContainers", [])}
        return _patched([inits, *self.patches])


def _patched(patch):
    encoded = base64.b64encode(json.dumps(patch).encode()).decode()
    return {"allowed": True, "patchType": "JSONPatch", "patch": encoded}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        review = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        request = review.pop("request")
        response = {"uid": request["uid"], **self.server.review(request["object"])}
        body = json.dumps(review | {"response": response}).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass
