"""What really ran, as the tasks themselves report it. No map's own state is trusted."""

import hashlib
import random
import secrets
import socketserver
from http.server import BaseHTTPRequestHandler

from tests.serving import Serving


def input_of(name, index):
    """Every item has its own bytes, and a few have many."""
    draw = random.Random(f"{name}/{index}")
    return draw.randbytes(draw.choice([10, 1000, 100_000, 100_000, 100_000, 12 << 20]))


def digest(data):
    return hashlib.md5(data).hexdigest()


class Ledger(Serving, socketserver.ThreadingTCPServer):
    """A context manager, and an HTTP server.

    A task asks for /receipt/MAP/INDEX/SEEN, where SEEN stands for the input that it got, and returns the
    answer as its result. /input/MAP/INDEX is an item's file, from a server that knows no ranges.
    """

    def __init__(self, host):
        super().__init__((host, 0), _Handler)
        self.url = f"http://{host}:{self.server_address[1]}"
        self.receipts = {}

    def issue(self, name, index, seen):
        receipt = secrets.token_hex(8)
        self.receipts[receipt] = name, int(index), seen
        return receipt

    def has_begun(self, name):
        return any(each[0] == name for each in list(self.receipts.values()))

    def check(self, name, inputs, results):
        """Each result must be a receipt that was given to a task of this map, for that place and input."""
        found = [self.receipts.get(result, f"no such receipt: {result!r}") for result in results]
        assert found == [(name, *each) for each in enumerate(inputs)], f"{name} has wrong results: {found}"

    def handle_error(self, *_):
        """Clients are killed, and transfers cut."""


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        _, kind, *parts = self.path.partition("?")[0].split("/")
        body = self.server.issue(*parts).encode() + b"\n" if kind == "receipt" else input_of(*parts)
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET  # noqa: N815

    def log_message(self, *_):
        pass
