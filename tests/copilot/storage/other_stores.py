"""A server on loopback that gives every request one error, in the words of Google's store or of Azure's."""

import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.serving import Serving


class RefusingStore(Serving, ThreadingHTTPServer):
    """`answer` is a status, and Google's message or Azure's code."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.address, self.answer = f"http://127.0.0.1:{self.server_port}", (404, "BlobNotFound")

    def handle_error(self, *_):
        """gcsfs hangs up on the requests that it makes beside one that has failed."""

    def azure_connection(self, account):
        return f"AccountName={account};AccountKey=bW9jaw==;BlobEndpoint={self.address}/{account};"


class _Handler(BaseHTTPRequestHandler):
    def refuse(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, words = self.server.answer
        self.send_response(status)
        if "x-ms-version" in self.headers:
            body = f"<Error><Code>{words}</Code><Message>No.</Message></Error>"
            self.send_header("x-ms-error-code", words)
            self.send_header("Content-Type", "application/xml")
        else:
            body = json.dumps({"error": {"code": status, "message": words}})
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body.encode())

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = refuse  # noqa: N815

    def log_message(self, *_):
        pass
