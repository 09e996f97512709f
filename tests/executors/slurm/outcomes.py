"""What a map's tasks left."""

from arraynode import MapPhase


def printed(run):
    assert run.wait(120).phase is MapPhase.SUCCEEDED
    return [result.outputs["stdout"] for result in run.results()]


def words(path):
    return path.read_text().split() if path.exists() else []


def reason_of_failure(run):
    status = run.wait(120)
    assert status.phase is MapPhase.FAILED
    return status.reason
