"""An HTTP proxy that gives chosen requests a made-up answer, or cuts their transfer short."""

import contextlib
import http.client
import json
import re
import socket
import socketserver
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import attrs

from tests.serving import Serving


@attrs.define
class Request:
    method: str
    path: str
    """With its query."""
    headers: http.client.HTTPMessage = attrs.field(repr=False)
    body: bytes = attrs.field(repr=False)
    client_address: str
    fault: object = None
    status: int | None = None


@attrs.frozen
class Answer:
    """Given in the server's place. The server never sees the request."""

    status: int
    body: str | bytes = b""
    headers: dict = attrs.Factory(dict)


@attrs.frozen
class Cut:
    """The connection ends after so many bytes of the answer's body. With None, before the server is asked."""

    after_bytes: int | None = None


def api_refusal(code, reason, message):
    status = {"kind": "Status", "apiVersion": "v1", "status": "Failure", "code": code}
    body = json.dumps(status | {"reason": reason, "message": message})
    return Answer(code, body, {"Content-Type": "application/json"})


def s3_refusal(status, code, message="made up by a test"):
    body = f"<Error><Code>{code}</Code><Message>{message}</Message></Error>"
    return Answer(status, body, {"Content-Type": "application/xml"})


@attrs.define(eq=False)
class Rule:
    """It holds until `end`, or the end of its `with` block, or until it has been used `times` times."""

    fault: object
    method: str
    path: str
    times: float
    hits: int = 0

    def end(self):
        self.times = 0

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.end()


class FaultyHttp(Serving, ThreadingHTTPServer):
    """Forwards `url`: plain HTTP on the server's own address, so pods reach it too. A context manager.

    Headers pass unchanged, so signatures and tokens hold. `requests` lists all that came, in order.
    """

    def __init__(self, upstream_url, tls=None):
        self._upstream, self._tls = urlsplit(upstream_url), tls
        super().__init__((self._upstream.hostname, 0), _Forwarder)
        self.url = f"http://{self._upstream.hostname}:{self.server_address[1]}"
        self.requests, self.sockets, self._rules, self._lock = [], set(), [], threading.Lock()

    def __exit__(self, *_):
        super().__exit__()
        self.drop_connections()

    def rule(self, fault, method=".*", path="", times=float("inf")):
        """`fault` is an Answer, a Cut, or a function from the Request to either or None.

        `method` and `path` are regular expressions, and `path` may match anywhere. The oldest rule wins.
        """
        self._rules.append(rule := Rule(fault, method, path, times))
        return rule

    def drop_connections(self):
        """Open watches end, so their clients have to ask again and meet the rules."""
        for each in list(self.sockets):
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def fault_for(self, request):
        with self._lock:
            for rule in self._rules:
                chosen = re.fullmatch(rule.method, request.method) and re.search(rule.path, request.path)
                if chosen and rule.hits < rule.times:
                    fault = rule.fault(request) if callable(rule.fault) else rule.fault
                    if fault:
                        rule.hits += 1
                        return fault
        return None

    def connect(self):
        if self._tls:
            return http.client.HTTPSConnection(self._upstream.netloc, context=self._tls)
        return http.client.HTTPConnection(self._upstream.netloc)

    def server_bind(self):
        """Without HTTPServer's reverse look-up of the address, which nothing answers in the cluster."""
        socketserver.TCPServer.server_bind(self)


class _Forwarder(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with contextlib.suppress(OSError, http.client.HTTPException), self._droppable(self.connection):
            super().handle()

    def log_message(self, *_):
        pass

    def forward(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = Request(self.command, self.path, self.headers, body, self.client_address[0])
        fault = request.fault = self.server.fault_for(request)
        self.server.requests.append(request)
        if isinstance(fault, Answer):
            body = fault.body.encode() if isinstance(fault.body, str) else fault.body
            self._begin(request, fault.status, ({"Content-Length": len(body)} | fault.headers).items())
            self.wfile.write(b"" if self.command == "HEAD" else body)
        elif fault == Cut():
            self.close_connection = True
        else:
            with contextlib.closing(self.server.connect()) as upstream:
                upstream.request(self.command, self.path, body, dict(self.headers))
                request.body = body[: 1 << 16]  # or every upload would stay in memory
                with self._droppable(upstream.sock):
                    self._relay(request, upstream.getresponse(), fault.after_bytes if fault else float("inf"))

    do_GET = do_HEAD = do_PUT = do_POST = do_PATCH = do_DELETE = forward  # noqa: N815

    def _begin(self, request, status, headers):
        request.status = status
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()

    def _relay(self, request, response, bytes_left):
        self._begin(request, response.status, response.getheaders())
        while data := response.read1(1 << 16):
            bytes_left -= len(data)
            sent = data[:bytes_left] if bytes_left < 0 else data
            if sent:
                self.wfile.write(b"%x\r\n%b\r\n" % (len(sent), sent) if response.chunked else sent)
            if bytes_left < 0:
                break
        if bytes_left < 0 or response.length or response.will_close:
            self.close_connection = True
        if response.chunked and bytes_left >= 0 and self.command != "HEAD":
            self.wfile.write(b"0\r\n\r\n")

    @contextlib.contextmanager
    def _droppable(self, connection):
        self.server.sockets.add(connection)
        try:
            yield
        finally:
            self.server.sockets.discard(connection)
