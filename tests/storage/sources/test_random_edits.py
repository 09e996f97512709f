"""Random edits between requests. Results equal a clean run's, and only items whose sources changed run."""

import os
import random
import shutil
from pathlib import Path

import pytest

from arraynode import ArraySpec, Host, LocalExecutor, Task

SCRIPT = 'echo "{{item}}" >> ran; ./tool.sh "{{item}}" settings.txt "$MODEL"'
NAMES = [f"{letter}.txt" for letter in "abcdef"]


class Project:
    """A model of the sources, which knows what each item's result is made from."""

    def __init__(self, seed, monkeypatch):
        self.draw, self.setenv = random.Random(seed), monkeypatch.setenv
        self.items, self.state = NAMES[:3], {}
        for name in (*NAMES, "tool.sh", "settings.txt", "MODEL"):
            self.set(name, 0)

    def set(self, name, version):
        self.state[name] = version
        if name == "MODEL":
            self.setenv(name, f"m{version}")
        elif name == "tool.sh":
            Path(name).write_text(f'#!/bin/sh\necho t{version} $(cat "$1" "$2") "$3"\n')
            Path(name).chmod(0o755)
        else:
            Path(name).write_text(f"{name[0]}{version} ")

    def edit(self):
        draw = self.draw
        match draw.choice(["input", "input", "shared", "items", "items", "touch", "copy", "variable"]):
            case "input":
                self.set(draw.choice(NAMES), draw.randrange(3))
            case "shared":
                self.set(draw.choice(["tool.sh", "settings.txt", "MODEL"]), draw.randrange(3))
            case "items":
                self.items = draw.sample(NAMES, draw.randint(1, len(NAMES)))
            case "touch":
                Path(draw.choice([*NAMES, "tool.sh"])).touch()
            case "copy":
                os.replace(shutil.copy(name := draw.choice([*NAMES, "settings.txt"]), "copy"), name)
            case "variable":
                self.setenv("UNUSED", str(draw.random()))

    def result(self, item):
        tool, settings, model = (self.state[name] for name in ("tool.sh", "settings.txt", "MODEL"))
        return f"t{tool} {item[0]}{self.state[item]} s{settings} m{model}"


def take_ran():
    lines = Path("ran").read_text().split() if Path("ran").exists() else []
    Path("ran").write_text("")
    return sorted(lines)


@pytest.fixture(params=["folder", "stream", "cache", "host", "host-stream"])
def request_results(request, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = {"folder": "--dir run", "stream": "--dir run --stream", "cache": "--cache cache"}.get(
        request.param
    )
    if flags:
        yield lambda items: cli(
            f"run {flags} --items -", "sh", "-c", SCRIPT, input="\n".join(items)
        ).stdout.splitlines()
        return
    task = Task(command=["sh", "-c", SCRIPT], inputs={"item": "file" if request.param == "host" else "str"})

    def submit(items):
        rows = {"item": items} if request.param == "host" else ({"item": each} for each in items)
        run = host.submit(ArraySpec(name="map", task=task, items=rows, output_prefix="map"), refresh=True)
        run.wait(60)
        assert [result.inputs["item"] for result in run.results()] == items
        return list(run.outputs("stdout"))

    with LocalExecutor() as executor, Host(executor, store="maps.db") as host:
        yield submit


@pytest.mark.parametrize("seed", range(int(os.environ.get("EDIT_SEEDS", "2"))))
def test_results_are_fresh_and_nothing_else_runs(request_results, monkeypatch, seed):
    project, requests = Project(seed, monkeypatch), []
    for _ in range(10):
        expected = {item: project.result(item) for item in project.items}
        assert request_results(project.items) == list(expected.values())
        ran, ever = take_ran(), {result for earlier in requests for result in earlier.values()}
        never_made = {item for item, result in expected.items() if result not in ever}
        just_made = {
            item
            for item, result in expected.items()
            if any(result in each.values() for each in requests[-2:])
        }
        assert never_made <= set(ran)
        assert (just_made & set(ran), len(set(ran))) == (set(), len(ran))
        requests.append(expected)
        for _ in range(project.draw.randrange(3)):
            project.edit()
