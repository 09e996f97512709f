import json

import pytest

from arraynode.kube import watch
from arraynode.kube.client import Client, Unreachable
from tests.kube.api_server import HANG_UP, PASS
from tests.waiting import until


class Diary:
    def __init__(self):
        self.heard, self.errors, self.opened = [], [], 0

    def listed(self, objects):
        self.heard.append([each["metadata"]["name"] for each in objects])

    def changed(self, changed, *, deleted):
        self.heard.append(("-" if deleted else "+") + changed["metadata"]["name"])

    def connection(self, error):
        if error:
            self.errors.append(error)
        else:
            self.opened += 1


@pytest.fixture
def follow(api):
    watches = []

    def start():
        diary = Diary()
        watches.append(watch.Watch(Client(api.kubeconfig), "/api/v1/pods", diary, label_selector="ours"))
        until(lambda: diary.opened)
        return diary

    yield start
    for each in watches:
        each.close()


def add(api, *names):
    for name in names:
        api.add({"metadata": {"name": name}})


def event(kind, subject):
    return json.dumps({"type": kind, "object": subject}).encode() + b"\n"


def test_it_lists_in_pages_and_then_follows(api, follow):
    api.page_size = 2
    add(api, *"abc")
    diary = follow()
    add(api, "d")
    api.remove("a")
    until(lambda: len(diary.heard) == 3)
    assert diary.heard == [["a", "b", "c"], "+d", "-a"]
    assert [request["query"]["labelSelector"] for request in api.requests] == ["ours"] * 3


@pytest.mark.parametrize(
    "breakage",
    [
        [b""],
        [HANG_UP],
        [b'{"type": "ADDED", "obj', HANG_UP],
        [b'{"type": "ADDED", "obj', b""],
        [b"<html>\n"],
        [event("ERROR", {"code": 500, "message": "etcd is away"})],
    ],
    ids=["ended", "dropped", "dropped-in-an-event", "ended-in-an-event", "garbage", "error-event"],
)
def test_a_broken_watch_resumes_and_neither_misses_nor_repeats(api, follow, breakage):
    diary = follow()
    add(api, "a")
    for data in breakage:
        api.send_to_watches(data)
    add(api, "b")
    until(lambda: "+b" in diary.heard)
    assert (diary.heard, diary.opened) == ([[], "+a", "+b"], 2)


def test_a_silent_connection_is_replaced(api, follow, monkeypatch):
    monkeypatch.setattr(watch, "WATCH_SECONDS", 0.4)
    diary = follow()
    api.muted = True
    add(api, "a")
    until(lambda: "+a" in diary.heard and diary.errors)
    assert (diary.heard, type(diary.errors[0])) == ([[], "+a"], Unreachable)


def test_a_bookmark_moves_the_version_on(api, follow):
    diary = follow()
    api.send_to_watches(event("BOOKMARK", {"metadata": {"resourceVersion": "77"}}))
    api.send_to_watches(b"")
    until(lambda: diary.opened == 2)
    assert (api.asked("watch")[1]["query"]["resourceVersion"], diary.heard) == ("77", [[]])


@pytest.mark.parametrize(
    "answer",
    [PASS, (410, {}), (504, {"details": {"causes": [{"reason": "ResourceVersionTooLarge"}]}})],
    ids=["410-event", "410-status", "restored-server"],
)
def test_a_version_that_the_server_lacks_leads_to_a_new_list(api, follow, answer):
    add(api, "a")
    diary = follow()
    api.muted, api.faults["watch"] = True, [answer]
    api.remove("a")
    add(api, "b")
    api.compact()
    until(lambda: len(diary.heard) == 2)
    assert (diary.heard, diary.errors) == ([["a"], ["b"]], [])


def test_a_list_that_fails_part_way_starts_again(api, follow):
    api.page_size, api.faults["list"] = 1, [(500, {}), PASS, (410, {}), PASS, HANG_UP]
    add(api, *"ab")
    diary = follow()
    assert (diary.heard, len(diary.errors)) == ([["a", "b"]], 2)


@pytest.mark.parametrize(
    ("verb", "answer"),
    [
        ("list", (200, {"metadata": {"resourceVersion": "1"}})),
        ("list", (200, b"<html>")),
        ("watch", (200, b"", {"Content-Type": "text/html"})),
        ("watch", (200, b"<html>")),
        ("watch", (200, b"{}\n")),
        ("watch", (200, event("NEWS", {"metadata": {"name": "b", "resourceVersion": "9"}}))),
    ],
)
def test_an_answer_that_cannot_be_read_is_an_error_and_no_news(api, follow, verb, answer):
    add(api, "a")
    api.faults[verb] = [answer]
    diary = follow()
    until(lambda: api.watches)
    assert (diary.heard, list(map(type, diary.errors))) == ([["a"]], [Unreachable])
