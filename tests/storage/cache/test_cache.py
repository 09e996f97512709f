"""The cache, through a node with real local processes."""

import itertools
import json
import os
import shutil
import threading
from pathlib import Path

import pytest
from attrs import evolve

from arraynode import ArraySpec
from arraynode.core.agent import AgentOptions
from arraynode.core.phases import MapPhase
from arraynode.core.pod import PodOptions
from arraynode.core.task import Task
from arraynode.storage import keeping as keeper
from arraynode.storage.cache import entries
from arraynode.storage.cache.keys import KEY_BYTES, Keys
from arraynode.storage.records.archive import Archive
from arraynode.storage.sources import contents
from arraynode.storage.sources.contents import Hasher
from arraynode.storage.surroundings import Surroundings
from copilot import storage
from copilot.formats.table import ItemTable
from tests.storage.driving import drive, files_under, stage

SAMPLE = Path(__file__).parents[2] / "samples/cache"
COPY = "cat {{x}} > {{outputs.copy}}; echo out; echo err >&2"


class Maps:
    def __init__(self, folder):
        self.folder, self._numbers = folder, itertools.count()

    def spec(self, script, values, kind="str", outputs=None, **options):
        name = f"map{next(self._numbers)}"
        task = Task(command=["sh", "-c", f"echo >> ran; {script}"], inputs={"x": kind}, outputs=outputs or {})
        options = {"cache": str(self.folder / "cache"), "output_prefix": str(self.folder / name), **options}
        return ArraySpec(name=name, task=task, items={"x": values}, keep_going=True, **options)

    def files(self, *texts):
        for number, text in enumerate(texts):
            (self.folder / f"{number}.txt").write_text(text)
        return [str(self.folder / f"{number}.txt") for number in range(len(texts))]

    def drive(self, spec, status=None, **options):
        self.node, status = drive(spec, status, cwd=self.folder, **options)
        return status

    def run(self, spec, status=None, **options):
        """Return how many tasks ran."""
        (self.folder / "ran").write_text("")
        self.status = self.drive(spec, status, **options)
        self.outputs = [result.outputs for result in self.node.results(self.status)]
        return len((self.folder / "ran").read_text())

    def stored(self, kind):
        return sorted((self.folder / "cache" / kind).glob("*/*"))


@pytest.fixture
def maps(tmp_path):
    return Maps(tmp_path)


def tree(root):
    paths = Path(root).rglob("*")
    return {path.relative_to(root): path.is_file() and path.read_bytes() for path in paths}


@pytest.mark.parametrize("bucket", [False, True])
def test_a_hit_has_every_output_and_log_and_outlives_the_cache(maps, bucket):
    cache = f"memory://{maps.folder.name}" if bucket else str(maps.folder / "cache")
    script = (
        "cd {{outputs.d}}; mkdir -p empty a/b; echo {{x}} > a/b/c; echo 7 > {{outputs.n}};"
        "echo hi > {{outputs.f}}; chmod +x {{outputs.f}}; seq 9000; echo err >&2"
    )
    outputs = {"d": "dir", "n": "int", "f": "file", "none": "optional[file]"}
    assert maps.run(maps.spec(script, ["a", "b"], outputs=outputs, cache=cache)) == 2
    first = maps.outputs[1]
    spec = maps.spec(script, ["b", "c"], outputs=outputs, cache=cache, batch=2)
    assert maps.run(spec) == 1
    storage.remove(cache)
    hit = maps.outputs[0]
    assert (hit["n"], hit["none"], tree(hit["d"])) == (7, None, tree(first["d"]))
    assert hit["f"].startswith(spec.output_prefix)
    assert os.access(hit["f"], os.X_OK)
    with Archive(spec.output_prefix) as archive:
        assert b"".join(archive.log(0, 0, "stdout")).split() == [b"%d" % n for n in range(1, 9001)]
        assert b"".join(archive.log(0, 0, "stderr")) == b"err\n"


def key(maps, script="cat {{x}}", x="a/in.txt", *, index=0, env=None, task=None, **options):
    spec = maps.spec(script, [str(maps.folder / x)], "dir" if x == "a" else "file", **options)
    spec = evolve(spec, task=evolve(spec.task, **task or {}))
    stage(spec)
    table = ItemTable(spec.output_prefix)
    return Keys(spec, spec.task, table, Surroundings(env=env)).note(index, table.row(0), Hasher())[:KEY_BYTES]


@pytest.fixture
def twins(maps):
    for name in ("a/in.txt", "b/in.txt", "a/other.txt"):
        (maps.folder / name).parent.mkdir(exist_ok=True)
        (maps.folder / name).write_text("same")


@pytest.mark.usefixtures("twins")
def test_the_key_covers_what_a_task_can_see(maps):
    constant = {"inputs": {"x": "file", "c": "int"}}
    changes = [
        {},
        {"script": "cat  {{x}}"},
        {"x": "a/other.txt"},
        {"x": "a"},
        {"outputs": {"n": "int"}},
        {"outputs": {"n": "str"}},
        {"task": constant | {"constants": {"c": 1}}},
        {"task": constant | {"constants": {"c": 2}}},
        {"env": {}},
        {"env": {"A": "1"}},
        {"pod": PodOptions(image="one")},
        {"pod": PodOptions(image="two")},
        {"pod": PodOptions(image="one", env={"A": "1"})},
        {"pod": PodOptions(image="one", secrets=["token"])},
        {"pod": PodOptions(template={"spec": {"containers": [{"image": "three"}]}})},
        {"agent": AgentOptions("query")},
        {"agent": AgentOptions("query", custom={"region": 1})},
    ]
    keys = [key(maps, **change) for change in changes]
    (maps.folder / "a/in.txt").write_text("else")
    keys += [key(maps), key(maps, x="a")]
    (maps.folder / "a/empty").mkdir()
    keys.append(key(maps, x="a"))
    assert len(set(keys)) == len(keys)


@pytest.mark.usefixtures("twins")
def test_the_index_and_the_folder_count_only_if_the_command_uses_them(maps):
    assert key(maps) == key(maps, x="b/in.txt", index=5, retries=3)
    assert key(maps, env={}) == key(maps, env={}, pod=PodOptions(image="unused"))
    assert key(maps, pod=PodOptions(image="i")) == key(maps, pod=PodOptions(image="i", resources={"cpu": 2}))
    for script in ("echo {{ index }}", "echo $ARRAYNODE_INDEX"):
        assert key(maps, script) != key(maps, script, index=5)
    assert key(maps, "ls {{x.parent}}") != key(maps, "ls {{x.parent}}", x="b/in.txt")


@pytest.mark.usefixtures("twins")
def test_a_folder_in_a_bucket_hashes_as_on_a_disk(maps):
    url = f"memory://{maps.folder.name}/a"
    (maps.folder / "a/empty").mkdir()
    storage.make_folder(f"{url}/empty")
    for name in ("in.txt", "other.txt"):
        storage.write_bytes(f"{url}/{name}", b"same")
    content, stamp = Hasher().hash(url, "dir")
    assert (content, stamp) == (
        Hasher().hash(str(maps.folder / "a"), "dir")[0],
        contents.stamp_of(url, "dir"),
    )
    storage.write_bytes(f"{url}/in.txt", b"same")
    assert stamp != contents.stamp_of(url, "dir")


def test_a_file_that_items_share_is_read_once(maps, monkeypatch):
    reads, chunks_of = [], contents.chunks_of
    monkeypatch.setattr(contents, "chunks_of", lambda url: reads.append(url) or chunks_of(url))
    files = maps.files("a", "b")
    maps.run(maps.spec("true", files * 10, "file"))
    assert sorted(reads) == files


def test_a_result_is_not_stored_if_its_input_changed_and_changed_back(maps, caplog):
    script = "cp -p {{x}} was; [ -e calm ] || echo b > {{x}}; cat {{x}}; [ -e calm ] || cp -p was {{x}}"
    files = maps.files("a\n")
    assert (maps.run(maps.spec(script, files, "file")), maps.outputs) == (1, [{"stdout": "b\n"}])
    assert "the inputs of item 0 changed" in caplog.text
    (maps.folder / "calm").touch()
    assert (maps.run(maps.spec(script, files, "file")), maps.outputs) == (1, [{"stdout": "a\n"}])


def too_new(path):
    body = json.dumps(
        json.loads(path.read_bytes().splitlines()[0]) | {"version": entries.VERSION + 1}
    ).encode()
    path.write_bytes(body + b"\n" + entries._checksum(bytes.fromhex(path.name), body))


@pytest.mark.parametrize(
    ("kind", "damage"),
    [
        ("entries", lambda path: path.write_bytes(path.read_bytes()[:-9])),
        ("entries", lambda path: path.write_bytes(path.read_bytes().replace(b"b3V0", b"b3V1"))),
        ("entries", lambda path: shutil.copy(max(path.parents[1].glob("*/*")), path)),
        ("entries", too_new),
        ("blobs", lambda path: path.write_bytes(b"z")),
        ("blobs", Path.unlink),
    ],
)
def test_damage_is_a_miss_and_is_repaired(maps, kind, damage):
    files = maps.files("a", "b")

    def run():
        count = maps.run(maps.spec(COPY, files, "file", {"copy": "file"}))
        assert [Path(each["copy"]).read_text() for each in maps.outputs] == ["a", "b"]
        return count

    assert run() == 2
    damage(maps.stored(kind)[0])
    assert (run(), run()) == (1, 0)


def test_a_failed_map_stores_its_successes_and_its_retry_takes_hits(maps):
    script = "[ {{x}} = a ] || [ -e mended ] && echo {{x}}"
    failing = maps.spec(script, ["a", "b"])
    assert (maps.run(failing), len(maps.stored("entries"))) == (2, 1)
    retry = maps.node.retry(maps.status).status
    (maps.folder / "mended").touch()
    assert maps.run(maps.spec(script, ["a", "b"])) == 1
    assert maps.run(failing, retry) == 0
    assert (maps.status.subtask(1).attempt, maps.outputs[1]) == (1, {"stdout": "b\n"})


def test_a_retry_is_stored_only_if_its_checkpoint_cannot_be_of_other_content(maps):
    spec = maps.spec("[ -e mended ] && cat {{x}}", maps.files("a", "b"), "file")
    maps.run(spec)
    retry = maps.node.retry(maps.status).status
    (maps.folder / "mended").touch()
    maps.files("changed")
    assert (maps.run(spec, retry), len(maps.stored("entries"))) == (2, 1)


def test_a_success_is_stored_only_under_the_task_that_made_it(maps):
    files = maps.files("a", "b")
    first = maps.spec("grep a {{x}}", files, "file")
    admitted = maps.drive(first, until=lambda status: status.live)
    failed = maps.drive(evolve(first, cache=None), admitted)
    mended = maps.spec("echo mended", files, "file")
    assert maps.run(evolve(first, task=mended.task), maps.node.retry(failed).status) == 1
    assert maps.outputs == [{"stdout": "a\n"}, {"stdout": "mended\n"}]
    assert (maps.run(mended), maps.outputs) == (1, [{"stdout": "mended\n"}] * 2)


def test_a_map_that_is_refused_neither_restores_hits_nor_stores_results(maps):
    maps.run(maps.spec("echo one", ["a"]))
    used = maps.spec("echo two", ["a"], cache=None)
    maps.run(used)
    before = files_under(maps.folder)
    assert maps.drive(maps.spec("echo one", ["a"], output_prefix=used.output_prefix)).phase is MapPhase.FAILED
    assert files_under(maps.folder) == before


@pytest.mark.parametrize("keeps_cache", [True, False])
def test_a_hit_that_was_never_saved_does_not_pass_for_a_commit(maps, keeps_cache):
    files = maps.files("a")
    maps.run(maps.spec(COPY, files, "file", {"copy": "file"}))
    spec = maps.spec(COPY, files, "file", {"copy": "file"})
    maps.drive(spec, until=lambda status: status.phase is not MapPhase.PENDING)
    maps.files("b")
    spec = spec if keeps_cache else evolve(spec, cache=None)
    admitted = maps.drive(spec, until=lambda status: status.live)
    assert maps.run(spec, admitted) == 1
    assert Path(maps.outputs[0]["copy"]).read_text() == "b"


def test_a_new_host_stores_what_the_last_one_did_not(maps):
    spec = maps.spec("cat {{x}}", maps.files("a", "b"), "file")
    running = maps.drive(spec, until=lambda status: status.live)
    ended = maps.drive(evolve(spec, cache=None), running, until=lambda status: status.phase.final)
    maps.files("changed")
    maps.drive(spec, ended)
    assert len(maps.stored("entries")) == 1


def test_a_cache_that_cannot_be_used_only_warns(maps, caplog):
    (maps.folder / "cache").write_text("a file")
    assert maps.run(maps.spec("echo {{x}}", list("abcdefghijklmnopqrstuvwxyz"))) == 26
    assert maps.status.phase is MapPhase.SUCCEEDED
    assert [record.getMessage().partition(":")[0] for record in caplog.records] == [
        "the cache cannot be read, so items run that it may hold",
        "some results are not stored in the cache",
    ]


@pytest.mark.parametrize(("limit", "abort"), [("STALL_SECONDS", False), ("ABORT_SECONDS", True)])
def test_a_cache_that_hangs_is_left_behind(maps, monkeypatch, caplog, limit, abort):
    freed = threading.Event()
    monkeypatch.setattr(entries.Entries, "holds", lambda *_: freed.wait())
    monkeypatch.setattr(entries.Entries, "store", lambda *_: freed.wait())
    monkeypatch.setattr(keeper, limit, 0.2)
    spec = maps.spec("true", ["a"])
    try:
        ended = maps.drive(spec, until=lambda status: status.phase.final)
        assert maps.drive(spec, ended, abort=abort).phase is MapPhase.SUCCEEDED
    finally:
        freed.set()
    assert "not stored in the cache" in caplog.text


def sample_spec(maps):
    return maps.spec(COPY, maps.files("sample\n"), "file", {"copy": "file"})


def test_the_sample_of_version_1_is_a_hit(maps):
    shutil.copytree(SAMPLE / "v1", maps.folder / "cache")
    assert maps.run(sample_spec(maps)) == 0
    assert Path(maps.outputs[0]["copy"]).read_text() == "sample\n"
