import pytest
from flyteidl.core.errors_pb2 import ErrorDocument

from copilot.formats.types import parse_type
from copilot.job.outputs import BadOutput
from copilot.job.upload import upload_outputs


def upload(folder, name="n"):
    return upload_outputs(folder, {name: parse_type("int")}, str(folder / "prefix"), 0, 0)


def failure(folder):
    (folder / "n").write_text("1")
    with pytest.raises(BadOutput) as caught:
        upload(folder)
    return caught.value.record.verdict, caught.value.record.cause, caught.value.record.message


def document(kind="RECOVERABLE", origin="USER"):
    error = {"code": "E", "message": "é" * 200, "kind": kind, "origin": origin, "timestamp": {"seconds": 9}}
    return ErrorDocument(error=error).SerializeToString()


@pytest.mark.parametrize(
    ("kind", "origin", "ours"),
    [
        ("RECOVERABLE", "USER", "user"),
        ("RECOVERABLE", "SYSTEM", "system"),
        ("NON_RECOVERABLE", "USER", "permanent"),
        ("NON_RECOVERABLE", "SYSTEM", "permanent"),
    ],
)
def test_error_document_wins_over_outputs_and_says_who_pays(tmp_path, kind, origin, ours):
    (tmp_path / "error.pb").write_bytes(document(kind, origin))
    assert failure(tmp_path) == (ours, "E", "E: " + "é" * 200)


@pytest.mark.parametrize("data", [b"", document()[:-1], b"\xff" * 20, b"\x08\x01", b"plain text"])
def test_damaged_error_document_still_fails_the_item(tmp_path, data):
    (tmp_path / "error.pb").write_bytes(data)
    assert failure(tmp_path)[:2] == ("user", "error.pb is damaged, or larger than 1 MiB")


def test_error_file_that_is_a_link_is_not_followed(tmp_path):
    (tmp_path / "_ERROR").symlink_to("n")
    assert failure(tmp_path)[2] == "_ERROR is not a regular file"


def test_declared_output_may_have_the_name(tmp_path):
    (tmp_path / "error.pb").write_text("7")
    assert upload(tmp_path, "error").outputs == {"error": 7}
