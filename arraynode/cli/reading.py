"""The commands that only read. They take no lock, so they work while the map runs."""

import json
from pathlib import Path

from attrs import asdict

from arraynode.cli.exits import Exit
from arraynode.core.phases import SubtaskPhase
from arraynode.hosting.places.refs import Ref
from arraynode.hosting.run import Run
from arraynode.report.html.facts import gather_facts
from arraynode.report.html.page import render
from arraynode.report.listing import rows_of_resources, rows_of_runs
from arraynode.report.results_csv import write_csv
from arraynode.report.results_field import write_field
from arraynode.report.streams import STDOUT, open_stdout, say, table, write_all
from arraynode.report.summary import status_document, summarize


def print_status(ref: Ref, *, as_json: bool) -> None:
    place = ref.open_to_read()
    # Ask before reading the status, so that a runner that finishes in between is not shown as stopped.
    has_runner = place.has_runner()
    with open_stdout() as out:
        if as_json:
            print(json.dumps(status_document(place, has_runner=has_runner)), file=out)
        else:
            print(summarize(place, has_runner=has_runner), file=out)


def print_runs(parent: Path | None, namespace: str | None, context: str | None) -> None:
    if not (rows := rows_of_runs(parent) if parent else rows_of_resources(namespace, context)):
        say(f"no runs in {parent or namespace or 'the namespace'}")
        return
    with open_stdout() as out:
        print(table(rows), file=out)


def print_results(ref: Ref, *, as_csv: bool, field: str | None, failed: bool, usage: bool) -> Exit:
    if usage and field is not None:
        raise ValueError("--field prints bare values, so it cannot go with --usage: try --field seconds")
    place = ref.open_to_read()
    lacking, counts, results = "", place.status.counts(), Run(place).results(failed=failed)
    with open_stdout() as out:
        if field is not None:
            lacking = write_field(place, field, results, out)
        elif as_csv:
            write_csv(place.task, results, out, place.status.origins, usage=usage)
        elif usage:
            out.writelines(
                json.dumps(each.to_dict() | {"usage": asdict(each.usage)}) + "\n" for each in results
            )
        else:
            out.writelines(json.dumps(result.to_dict()) + "\n" for result in results)
    if failed and (
        others := sum(counts.values()) - counts[SubtaskPhase.SUCCEEDED] - counts[SubtaskPhase.FAILED]
    ):
        say(f"arraynode: --failed leaves out what was aborted or has not ended: {others:,} more")
    if lacking:
        say(f"arraynode: {lacking}")
    return Exit.FAILED if lacking else Exit.OK


def write_report(ref: Ref, target: Path) -> None:
    place = ref.open_to_read()
    is_inside = any(
        target.resolve().is_relative_to(Path(home).resolve()) for home in (ref.text, place.prefix or ref.text)
    )
    if is_inside and target.exists() and target.suffix not in (".html", ".htm"):
        raise ValueError(f"{target} belongs to the run: give the report another name")
    page = render(gather_facts(place)).encode(errors="backslashreplace")
    if target == Path("-"):
        write_all(STDOUT, page)
    else:
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(page)
