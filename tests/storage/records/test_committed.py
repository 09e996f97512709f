from pathlib import Path

import pytest

from arraynode.storage.records.archive import Archive, LostResult
from arraynode.storage.records.committed import check_copies, checked_outputs
from copilot import storage
from copilot.formats.records import ErrorRecord
from copilot.formats.types import Signature
from copilot.job.download import download_inputs
from copilot.job.upload import upload_outputs

SAMPLE = str(Path(__file__).parents[2] / "samples" / "records-with-checksums")
TYPES = Signature.parse({}, {"d": "dir", "parts": "list[file]"}).outputs


def test_the_sample_opens_and_passes_its_checks():
    types = Signature.parse({}, {"n": "int", "d": "dir"}).outputs
    with Archive(SAMPLE, "sample") as archive:
        commit = archive.commit(0, 0)
        assert commit.files == {"outputs/d/a.txt": (2, 3723141383)}
        assert checked_outputs(archive, 0, 0, commit, types) == {"n": 42, "d": f"{SAMPLE}/0/0/outputs/d"}
        assert list(archive.stdout(1, 0, archive.commit(1, 0))) == [b"hello\n"]
        assert archive.record(2, 0) == ErrorRecord("user", "exit code 3", "why")


@pytest.mark.parametrize("place", ["{}/data", "file://{}/data", "memory://committed{}"])
def test_files_are_checked_wherever_they_are_stored(tmp_path, place):
    prefix = place.format(tmp_path)
    for name in ("d/a", "d/deep/b", "parts/0.txt", "parts/1.txt"):
        storage.write_bytes(f"{tmp_path}/out/{name}", b"abc")
    (tmp_path / "out/d/empty").mkdir()
    commit = upload_outputs(tmp_path / "out", TYPES, prefix, 0, 0)

    def copy_to(name):
        copies = {}
        download_inputs(outputs, TYPES, tmp_path / name, copies=copies)
        check_copies(f"{prefix}/0/0", commit, copies)

    with Archive(prefix) as archive:
        outputs = checked_outputs(archive, 0, 0, commit, TYPES, reads_all=True)
        copy_to("sound")
        storage.write_bytes(url := outputs["parts"][1], b"abd")
        with pytest.raises(ValueError, match=r"parts/1\.txt was altered"):
            copy_to("altered")
        storage.write_bytes(url, b"ab")
        with pytest.raises(LostResult, match=r"item 0 .*parts/1\.txt has 2 bytes, not 3"):
            checked_outputs(archive, 0, 0, commit, TYPES)
        storage.remove_file(f"{outputs['d']}/deep/b")
        with pytest.raises(LostResult, match="d/deep/b is missing"):
            checked_outputs(archive, 0, 0, commit, TYPES)
