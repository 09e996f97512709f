import json
import sys
import threading
import urllib.error

import arraynode


def test_an_exception_keeps_its_type_and_what_can_travel():
    class Response:
        def __init__(self):
            self.status, self.socket = 429, threading.Lock()

    class StatusError(Exception):
        __slots__ = ("tries",)

        def __init__(self, *, response):
            super().__init__("refused")
            self.response, self.tries, self.itself = response, 3, self

    def fail(index):
        raise [
            urllib.error.HTTPError("url", 429, "Slow down", {"Retry-After": "1"}, sys.stdin),
            StatusError(response=Response()),
            ExceptionGroup("both", [KeyError(threading.Lock()), ValueError(1)]),
            FileNotFoundError(2, "No such file", "name"),
            json.JSONDecodeError("bad", "text", 1),
        ][index]

    http, status, group, missing, bad = arraynode.map(fail, range(5), errors="return", parallelism=1)
    assert (type(http), http.code, http.headers) == (urllib.error.HTTPError, 429, {"Retry-After": "1"})
    assert (type(status), status.response.status, status.tries) == (StatusError, 429, 3)
    assert status.itself is status
    assert [type(each) for each in group.exceptions] == [KeyError, ValueError]
    assert (type(missing), str(missing)) == (FileNotFoundError, "[Errno 2] No such file: 'name'")
    assert (bad.pos, str(bad)) == (1, "bad: line 1 column 2 (char 1)")
