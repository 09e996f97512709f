"""`submit(refresh=True)`, and the retry of a map whose upstream has changed."""

import os
from pathlib import Path

import pytest
from attrs import evolve

from arraynode import ArraySpec, Host, LocalExecutor, MapPhase, PodOptions, Task
from arraynode.testing import SimulatedPods

COPY = Task(command=["copy", "{{text}}"], inputs={"text": "file"}, outputs={"y": "str"})


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "abc":
        Path(name).write_text(name)


class Pods:
    """Simulated pods that note what they ran, and fail on the text `bad`."""

    def __init__(self):
        self.ran = []
        self.executor = SimulatedPods(run=self._run)

    def _run(self, spec, index, inputs):
        (value,) = inputs.values()
        value = Path(value).read_text() if "text" in inputs else value
        self.ran.append((spec.name, value))
        if value == "bad":
            raise ValueError(value)
        return {"y": "".join(value).upper()}

    def take(self):
        ran, self.ran = sorted(self.ran, key=str), []
        return ran


@pytest.fixture(params=["disk", "bucket"])
def root(request, tmp_path):
    return "maps" if request.param == "disk" else f"memory://{tmp_path.name}"


def copies(root, names, **options):
    return ArraySpec(
        name="a",
        task=COPY,
        items={"text": list(names)},
        output_prefix=f"{root}/a",
        pod=PodOptions(),
        **options,
    )


def pipeline(host, root, names):
    a = host.submit(copies(root, names), refresh=True)
    each = Task(command=["each", "{{x}}"], inputs={"x": "str"}, outputs={"y": "str"})
    b = host.submit(
        ArraySpec(name="b", task=each, items={"x": a.outputs("y")}, output_prefix=f"{root}/b"), refresh=True
    )
    join = Task(
        command=["join"], inputs={"ys": "list[str]"}, outputs={"y": "str"}, constants={"ys": b.outputs("y")}
    )
    c = host.submit(ArraySpec(name="c", task=join, size=1, output_prefix=f"{root}/c"), refresh=True)
    assert c.wait(30).phase is MapPhase.SUCCEEDED, c.status.reason
    return next(iter(c.outputs("y")))


def test_staleness_flows_down_a_pipeline_and_nothing_else_runs(root):
    with Host((pods := Pods()).executor, store="maps.db") as host:
        assert pipeline(host, root, "ab") == "AB"
        pods.take()
        assert (pipeline(host, root, "ab"), pods.take()) == ("AB", [])
        assert [run.status.generation for run in host.runs()] == [0, 0, 0]
        Path("b").write_text("x")
        assert pipeline(host, root, "cab") == "CAX"
        assert pods.take() == [("a", "c"), ("a", "x"), ("b", "C"), ("b", "X"), ("c", ["C", "A", "X"])]
        Path("b").write_text("b")
        assert (pipeline(host, root, "ab"), pods.take()) == ("AB", [])


def test_refresh_retries_what_failed(root):
    outcomes = iter(["fail"])
    with Host(SimulatedPods(lambda *_: next(outcomes, "succeed"), run=lambda *_: {"y": ""})) as host:
        assert host.submit(copies(root, "a")).wait().phase is MapPhase.FAILED
        assert host.submit(copies(root, "a"), refresh=True).wait().phase is MapPhase.SUCCEEDED


def test_a_retry_uploads_a_mended_input_again(root):
    Path("b").write_text("bad")
    with Host((pods := Pods()).executor) as host:
        run = host.submit(copies(root, "abc", keep_going=True))
        assert run.wait().phase is MapPhase.FAILED
        pods.take()
        Path("b").write_text("mended")
        run.retry()
        assert (list(run.outputs("y")), pods.take()) == (["A", "MENDED", "C"], [("a", "mended")])


def test_another_image_makes_every_result_stale(root):
    with Host((pods := Pods()).executor) as host:
        for image in "one", "one", "two":
            host.submit(evolve(copies(root, "a"), pod=PodOptions(image=image)), refresh=True).wait()
        assert len(pods.take()) == 2


def test_only_refresh_takes_other_items_and_it_takes_no_other_command(root):
    with Host(Pods().executor) as host:
        host.submit(copies(root, "a")).wait()
        with pytest.raises(ValueError, match="other items: submit it with refresh=True"):
            host.submit(copies(root, "ab"))
        with pytest.raises(ValueError, match="another task"):
            host.submit(evolve(copies(root, "a"), task=evolve(COPY, command=["other"])), refresh=True)


def test_a_reader_with_an_old_status_gets_an_error_and_no_other_items_result(root):
    from arraynode.storage.results.reading import read_results

    with Host(Pods().executor) as host:
        run = host.submit(copies(root, "ab"))
        status, spec = run.wait(), run.spec
        host.submit(copies(root, "ba"), refresh=True).wait()
    with pytest.raises(ValueError, match="new table"):
        list(read_results(evolve(spec, items=None), status))


def test_a_map_that_runs_is_ended_first_and_keeps_what_it_has_made():
    script = "echo {{x}} >> ran; [ {{x}} != 2 ] || sleep 60; echo {{x}}"
    task = Task(command=["sh", "-c", script], inputs={"x": "int"})
    with LocalExecutor() as executor, Host(executor) as host:
        next(host.submit(ArraySpec(name="a", task=task, items={"x": [1, 2]}, output_prefix="out")).follow())
        run = host.submit(
            ArraySpec(name="a", task=task, items={"x": [3, 1]}, output_prefix="out"), refresh=True
        )
        assert list(run.outputs("stdout")) == ["3", "1"]
    assert Path("ran").read_text().split().count("1") == 1


def test_an_edited_function_is_a_changed_source():
    def times(factor):
        def multiply(x: int) -> int:
            return x * factor

        return ArraySpec(name="a", task=Task.from_function(multiply), items={"x": [1]}, output_prefix="out")

    with Host(SimulatedPods()) as host:
        assert [list(host.submit(times(n), refresh=True).outputs("result")) for n in (2, 3, 2)] == [
            [2],
            [3],
            [2],
        ]


@pytest.mark.parametrize("cache", [None, "cache"])
def test_a_function_runs_again_after_a_file_or_a_variable_that_it_read_has_changed(monkeypatch, cache):
    def read(name: str) -> str:
        with open("ran", "a") as ran:
            ran.write(name)
        return Path(name).read_text() + Path("c").read_text() + os.environ["MODEL"]

    def request():
        Path("ran").write_text("")
        name = f"m{len(host.runs())}" if cache else "m"
        spec = ArraySpec(
            name=name,
            task=Task.from_function(read),
            items={"name": ["a", "b"]},
            output_prefix=name,
            cache=cache,
        )
        (run := host.submit(spec, refresh=True)).wait()
        return list(run.outputs("result")), sorted(Path("ran").read_text())

    monkeypatch.setenv("MODEL", "1")
    with LocalExecutor() as executor, Host(executor) as host:
        assert request() == (["ac1", "bc1"], ["a", "b"])
        assert request() == (["ac1", "bc1"], [])
        Path("a").write_text("A")
        assert request() == (["Ac1", "bc1"], ["a"])
        Path("c").write_text("C")
        assert request() == (["AC1", "bC1"], ["a", "b"])
        monkeypatch.setenv("MODEL", "2")
        assert request() == (["AC2", "bC2"], ["a", "b"])
