import json
from pathlib import Path

import pytest
from attrs import evolve

from copilot.formats.attempts import Attempts
from copilot.formats.entries import Entry
from copilot.formats.orders import Orders, WorkerReport

SAMPLES = Path(__file__).parents[2] / "samples/workers"
ORDERS = Orders(
    uid="3f2a",
    number=7,
    add=Attempts.of_runs([(4, 5, 1), (100, 200, 0)]),
    alone=Attempts.of([(4, 1)]),
    may_have_begun=Attempts.of([(100, 0)]),
    keep=150,
    interval_seconds=0.2,
    timeout_seconds=60.0,
)
REPORT = WorkerReport(
    uid="3f2a",
    slots=2,
    confirms=7,
    running=Attempts.of([(4, 1)]),
    queued=Attempts.of_runs([(102, 200, 0)]),
    seconds_each=0.25,
    entries=(
        Entry(100, 0, "committed", "", b'{"version":1,"outputs":{}}', b"\xff\n", b""),
        Entry(101, 0, "user", "exit code 3", None, None, b"no\n"),
    ),
)
BOTH = pytest.mark.parametrize(("message", "name"), [(ORDERS, "orders-v1"), (REPORT, "report-v1")])


@BOTH
def test_the_sample_opens_whole(message, name):
    assert type(message).decode((SAMPLES / name).read_bytes(), name) == message
    assert type(message).decode(message.encode(), name) == message


def test_only_orders_with_sizes_by_item_are_closed_to_the_workers_of_an_earlier_release():
    sized = evolve(ORDERS, slot_size={"memory": 4e9, "cpu": 0.5}, timeout_seconds="{{limit}}")
    assert Orders.decode((SAMPLES / "orders-v2").read_bytes(), "") == sized
    assert Orders.decode(sized.encode(), "") == sized
    assert [json.loads(each.encode())["version"] for each in (ORDERS, sized)] == [1, 2]


@BOTH
def test_no_cut_or_altered_file_reads_as_another(message, name):
    data = message.encode().removesuffix(b"\n") if message is ORDERS else message.encode()
    for at in range(len(data)):
        for damaged in (data[:at], data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]):
            with pytest.raises(ValueError, match=f"{name} is damaged"):
                type(message).decode(damaged, name)
