"""Inputs on a web server that offers nothing but GET."""

import os
import socket
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import botocore.session
import pytest
from botocore.config import Config

from copilot import storage
from copilot.limits import refusals
from copilot.storage import errors as storage_errors
from tests.cluster.http_faults import Cut

DATA = os.urandom(1 << 10) * (12 << 10)
SIGNATURE = "?Signature=" + "hunter2%2F" * 40


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        server.logins.append(self.headers["Authorization"])
        body = server.files.get(self.path, 404)
        fault = server.faults.pop(0) if server.faults else None
        if isinstance(status := fault or body, int):
            self.send_error(status)
            return
        body = body[::-1] if fault == "changed" else body
        self.send_response(200)
        self.send_header("Last-Modified", "Tue, 01 Sep 2026 00:00:00 GMT")
        if server.framing == "length":
            self.send_header("Content-Length", len(body))
        elif server.framing == "chunks":
            self.send_header("Transfer-Encoding", "chunked")
            body = b"%x\r\n%b\r\n0\r\n\r\n" % (len(body), body)
        self.end_headers()
        with suppress(OSError):
            self.wfile.write(body[: len(body) // 2] if fault == "cut" else body)

    def log_message(self, *_):
        pass


@pytest.fixture
def web():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.faults, server.logins, server.framing = {"/f": DATA}, [], [], "length"
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("framing", ["length", "chunks", "none"])
def test_a_large_file_comes_whole_or_not_at_all(web, framing):
    web.framing = framing
    for web.faults in ([], ["cut", 503]):
        assert storage.read_bytes(f"{web.url}/f") == DATA
    web.faults = ["cut", "changed"]
    with pytest.raises(OSError, match="changed while it was read"):
        storage.read_bytes(f"{web.url}/f")


@pytest.mark.parametrize(
    ("status", "kind"),
    [
        (503, storage.StorageUnavailable),
        (429, storage.StorageUnavailable),
        (404, FileNotFoundError),
        (403, storage.StorageRefused),
    ],
)
def test_a_status_is_told_apart_and_no_error_quotes_a_secret(web, status, kind, tmp_path):
    web.files[f"/f{SIGNATURE}"] = status
    url = web.url.replace("//", "//me:hunter2@") + f"/f{SIGNATURE}"
    with pytest.raises(kind, match=f"{web.url}/f") as raised:
        storage.get(url, str(tmp_path / "f"))
    assert "hunter2" not in str(raised.value)
    web.files["/folder"] = status
    with pytest.raises(kind):
        storage.get_folder(f"{web.url}/folder", str(tmp_path / "folder"))
    assert web.logins[0] == "Basic bWU6aHVudGVyMg=="


def test_an_unknown_host_is_waited_for_only_for_a_while(monkeypatch):
    def look_up(*_):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    with pytest.raises(storage.StorageUnavailable):
        storage.exists("http://localhost/f")
    monkeypatch.setattr(refusals, "DOUBT_SECONDS", 0)
    with pytest.raises(storage.StorageRefused, match="its host is unknown"):
        storage.exists("http://localhost/f")


def test_only_a_hosts_own_answer_restarts_its_wait(web, monkeypatch):
    unknown = refusals.Refusal(refusals.RefusalKind.DOUBTFUL, "its host is unknown")

    def is_given_up(url, now):
        monkeypatch.setattr(storage_errors._history(url), "clock", lambda: now)
        return isinstance(storage_errors.error_for(unknown, url, ""), storage.StorageRefused)

    assert not is_given_up("http://mistyped/f", 0)
    assert not is_given_up(web.url, 200)
    assert storage.exists(f"{web.url}/f")
    storage.note_login_has_worked("http://mistyped/f")
    assert is_given_up("http://mistyped/f", 400)
    assert not is_given_up(web.url, 400)


def test_items_are_waited_for(web, cli):
    web.files, web.faults = {"/items.txt": b"a\nb\n"}, [503]
    assert cli(f"run --items {web.url}/items.txt", "echo", "{{item}}").stdout == "a\nb\n"


def test_signed_item_files_that_differ_are_named_without_their_signatures(web, cli):
    web.files = {f"/a.csv{SIGNATURE}": b"x,y\n1,2\n", f"/b.csv{SIGNATURE}": b"x,z\n1,2\n"}
    flags = " ".join(f"--items {web.url}{name}" for name in web.files)
    stderr = cli(f"run {flags}", "env", code=2).stderr
    assert ("b.csv has the inputs" in stderr, "hunter2" in stderr) == (True, False)


def test_signed_items_and_inputs_work_under_a_cache_and_leave_no_signature(web, cli, tmp_path):
    rows = f"item\n{web.url}/a.txt{SIGNATURE}\n{web.url}/absent.txt{SIGNATURE}\n"
    web.files = {f"/items.csv{SIGNATURE}": rows.encode(), f"/a.txt{SIGNATURE}": b"A"}
    flags = f"run --items {web.url}/items.csv{SIGNATURE} --input item:file --cache cache --dir"
    for folder in ("first", "run"):
        web.faults = ["cut"]
        script = "echo >> ran; basename {{item}}; cat {{item}}"
        done = cli(f"{flags} {folder}", "sh", "-c", script, code=1)
        assert done.stdout == "a.txt\nA"
        assert "hunter2" not in done.stderr + str(cli.status(folder))
    assert (tmp_path / "ran").read_text() == "\n"
    cli("report run -o report.html")
    holders = {
        path.name for path in tmp_path.rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()
    }
    assert holders <= {"items.rows", "results.jsonl"}


def test_a_presigned_url_goes_on_by_range(cluster, s3_faults):
    storage.write_bytes(url := f"{cluster.prefix}/a b+c", DATA)
    client = botocore.session.Session().create_client("s3", config=Config(signature_version="s3v4"))
    bucket, key = url.split("/", 3)[2:]
    s3_faults.rule(Cut(5 << 20), "GET", times=1)
    signed = client.generate_presigned_url("get_object", {"Bucket": bucket, "Key": key})
    assert storage.read_bytes(signed) == DATA
    assert s3_faults.requests[-1].headers["Range"] == f"bytes={5 << 20}-"
