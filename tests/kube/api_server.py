"""Enough of an API server, on loopback, to break in the ways that a real one does only by chance."""

import copy
import json
import queue
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

from arraynode.executors.kubernetes.log_marks import MARKS_ANNOTATION

CAPTURED = Path(__file__).parent / "captured"
HANG_UP = "hang up"
PASS = None


def captured_pod(name):
    return json.loads((CAPTURED / "pods" / f"{name}.json").read_text())


def captured_error(name):
    reply = json.loads((CAPTURED / "api-errors" / f"{name}.json").read_text())
    return reply["http_status"], reply["body"]


def forbidden(verb, resource="pods"):
    message = f'User "u" cannot {verb} resource "{resource}" in API group "" in the namespace "demo"'
    return 403, {"reason": "Forbidden", "message": message}


class ApiServer:
    """`faults[verb]` is a list of answers to give first, each one of:

    (code, body) or (code, body, headers); HANG_UP; PASS; or a function of the request's real handler.
    """

    def __init__(self, folder, tls=None):
        self.pods, self.requests, self.faults, self.always = {}, [], {}, {}
        self.log, self.page_size, self.muted = b"the log\n", 500, False
        self.adds_marks = True
        """Whether a log has the lines that a pod's shell prints round it."""
        self._events, self.watches, self._lock = [], [], threading.RLock()
        self._oldest = 0
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self._server.api = self
        self._server.handle_error = lambda *_: None
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        self.kubeconfig = folder / "kubeconfig"
        config = {
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "c", "user": "u", "namespace": "demo"}}],
            "clusters": [
                {"name": "c", "cluster": {"server": f"http://127.0.0.1:{self._server.server_port}"}}
            ],
            "users": [{"name": "u", "user": {"token": "the-token"}}],
        }
        self.kubeconfig.write_text(json.dumps(config))

    def close(self):
        self.send_to_watches(HANG_UP)
        self._server.shutdown()
        self._server.server_close()

    def asked(self, verb):
        return [request for request in self.requests if request["verb"] == verb]

    def add(self, pod):
        pod = {"status": {"phase": "Pending"}, **copy.deepcopy(pod)}
        pod["metadata"] |= {"uid": uuid.uuid4().hex, "namespace": "demo"}
        pod["metadata"]["creationTimestamp"] = "2026-01-01T00:00:00Z"
        return self._emit("ADDED", pod)

    def become(self, name, captured):
        """Give a pod the status of a captured one."""
        pod = copy.deepcopy(self.pods[name])
        status = json.dumps(captured_pod(captured)["status"])
        pod["status"] = json.loads(
            status.replace('"primary"', json.dumps(pod["spec"]["containers"][0]["name"]))
        )
        pod["spec"]["nodeName"] = "node"
        self._emit("MODIFIED", pod)

    def remove(self, name):
        pod = copy.deepcopy(self.pods[name])
        pod["metadata"]["deletionTimestamp"] = "2026-01-01T00:01:00Z"
        return self._emit("DELETED", pod)

    def compact(self):
        """Forget the history, so that each watch has to list again."""
        with self._lock:
            self._events.append(None)
            self._oldest, self.muted = len(self._events), False
            self.send_to_watches(b"")

    def send_to_watches(self, data):
        """Raw bytes, or no bytes to end the watches cleanly, or HANG_UP."""
        with self._lock:
            for watch in self.watches:
                watch.put(data)

    def _emit(self, kind, pod):
        with self._lock:
            pod["metadata"]["resourceVersion"] = str(len(self._events) + 1)
            self.pods[pod["metadata"]["name"]] = pod
            if kind == "DELETED":
                del self.pods[pod["metadata"]["name"]]
            self._events.append(json.dumps({"type": kind, "object": pod}).encode() + b"\n")
            if not self.muted:
                self.send_to_watches(self._events[-1])
            return pod

    def answer(self, request):
        self.requests.append(request)
        verb = request["verb"]
        with self._lock:
            fault = self.faults[verb].pop(0) if self.faults.get(verb) else self.always.get(verb)

        def handle():
            with self._lock:
                if request["name"] and request["name"] not in self.pods:
                    return captured_error("404-not-found")
                return getattr(self, f"_{verb}")(request)

        return fault(handle) if callable(fault) else fault or handle()

    def _list(self, request):
        start = int(request["query"].get("continue", 0))
        metadata = {"resourceVersion": str(len(self._events))}
        if (end := start + self.page_size) < len(self.pods):
            metadata["continue"] = str(end)
        return 200, {"metadata": metadata, "items": list(self.pods.values())[start:end]}

    def _watch(self, request):
        version, watch = int(request["query"]["resourceVersion"]), queue.Queue()
        if version < self._oldest:
            backlog = [json.dumps(captured_error("410-gone-on-watch")[1]).encode() + b"\n", b""]
        else:
            backlog = self._events[version:]
        for data in backlog:
            watch.put(data)
        self.watches.append(watch)
        return 200, watch

    def _create(self, request):
        if request["body"]["metadata"]["name"] in self.pods:
            return captured_error("409-already-exists")
        return 201, self.add(request["body"])

    def _get(self, request):
        return 200, self.pods[request["name"]]

    def _log(self, request):
        name = request["name"]
        annotations = self.pods.get(name, {}).get("metadata", {}).get("annotations") or {}
        if self.adds_marks and MARKS_ANNOTATION in annotations:
            mark = f"arraynode: the log of {name} %s\n".encode()
            return 200, mark % b"begins" + self.log + mark % b"ends"
        return 200, self.log

    def _delete(self, request):
        if request["body"]["preconditions"]["uid"] != self.pods[request["name"]]["metadata"]["uid"]:
            return captured_error("409-conflict")
        return 200, self.remove(request["name"])


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def serve(self):
        url = urlsplit(self.path)
        query = dict(parse_qsl(url.query))
        name, _, part = url.path.partition("/pods")[2].lstrip("/").partition("/")
        reading = part or ("get" if name else "watch" if "watch" in query else "list")
        verb = {"POST": "create", "DELETE": "delete", "GET": reading}[self.command]
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
        request = {"verb": verb, "name": name, "query": query, "body": body, "headers": self.headers}
        request["connection"] = self.connection
        answer = self.server.api.answer(request)
        if answer == HANG_UP:
            self.close_connection = True
        else:
            self.reply(*answer)

    do_GET = do_POST = do_DELETE = serve  # noqa: N815

    def reply(self, code, body, headers=()):
        self.send_response(code)
        for header in dict(headers).items():
            self.send_header(*header)
        if isinstance(body, queue.Queue):
            self.stream(body)
            return
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def stream(self, watch):
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        self.close_connection = True
        while (data := watch.get()) != HANG_UP:
            self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))
            if not data:
                return

    def log_message(self, *_):
        pass
