import random
import select
import socket
from collections import Counter

from attrs import evolve

from arraynode.core.phases import SubtaskPhase
from arraynode.hosting.places.folder import RunFolder
from tests.cli.shell import sh

HOSTILE = "</pre></script><script>alert(1)</script><img src=x onerror=alert(2)>&amp;"


def square(page, number):
    canvas = page.locator("canvas")
    columns = int(canvas.get_attribute("data-columns"))
    pitch = canvas.bounding_box()["width"] / columns
    return {"x": (number % columns + 0.5) * pitch, "y": (number // columns + 0.5) * pitch}


def point_at(page, number):
    page.hover("canvas", position=square(page, number))
    return page.inner_text("output")


def test_a_real_run_is_shown_with_its_text_as_text(cli, visit):
    (cli.cwd / "items.txt").write_text(f"fine\n{HOSTILE}\nflaky\n")
    script = "case {{index}}$ARRAYNODE_ATTEMPT in 1?) echo log {{item}} >&2; exit 3;; 20) exit 1;; esac"
    cli("run --dir run --items items.txt --retries 1", *sh(script), code=1)
    cli("report run -o report.html")
    page = visit(cli.cwd / "report.html")

    assert [point_at(page, index) for index in range(3)] == [
        "Item 0: succeeded",
        "Item 1: failed, exit code 3",
        "Item 2: succeeded on a retry",
    ]
    assert page.inner_text("#failures pre") == f"log {HOSTILE}"
    assert page.inner_text("#failures h3 code") == f"item = {HOSTILE}"
    assert page.locator("#slowest tbody tr").count() == 5
    assert HOSTILE in page.inner_text("#slowest")
    assert (page.locator("script").count(), page.locator("img").count()) == (1, 0)
    assert page.locator("#timeline rect.failed").count()
    assert page.locator("#durations rect.succeeded").count()
    assert "missing" not in page.inner_text("#caveats")

    papers = set()
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        papers.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert len(papers) == 2

    with socket.create_server(("127.0.0.1", 0)) as server:
        fetch = "url => fetch(url, {mode: 'no-cors', signal: AbortSignal.timeout(5000)}).catch(e => e.name)"
        assert page.evaluate(fetch, f"http://127.0.0.1:{server.getsockname()[1]}/") == "TypeError"
        assert select.select([server], [], [], 0)[0] == []


def test_a_million_random_outcomes_fit_in_5_mb_and_each_can_be_found(cli, visit):
    size, draw = 1_000_000, random.Random(7)
    phases = draw.choices([phase.value for phase in SubtaskPhase], [1, 1, 1, 1, 4, 16, 1], k=size)
    causes = draw.choices(range(64), k=size)
    phases[999_999], causes[999_999] = SubtaskPhase.FAILED.value, 63
    cli(f"run --dir run --range {size} -j 1 --fail-fast", "false", code=1)
    store = RunFolder.open(cli.cwd / "run").store
    old = store.saved()
    columns = evolve(
        old.status.columns,
        phase=old.status.columns.phase.put(dict(enumerate(phases))),
        cause=old.status.columns.cause.put(dict(enumerate(causes))),
    )
    texts = tuple(f"{number} {HOSTILE}" for number in range(64))
    store.write(evolve(old, status=evolve(old.status, columns=columns, causes=texts)), replacing=old)
    cli("report run -o report.html")
    assert (cli.cwd / "report.html").stat().st_size < 5_000_000

    page = visit(cli.cwd / "report.html")
    assert f"{Counter(phases)[SubtaskPhase.FAILED.value]:,} failed" in page.inner_text(".legend")
    assert set(page.locator("summary strong").all_inner_texts()) == set(texts)
    assert point_at(page, 1999).startswith("Items 999500 to 999999: ")
    page.click("canvas", position=square(page, 1999))
    assert point_at(page, 999) == f"Item 999999: failed, 63 {HOSTILE}"
    page.click("button")
    page.fill("input", str(first := phases.index(SubtaskPhase.ABORTED.value)))
    assert page.inner_text("output") == f"Item {first}: aborted"
