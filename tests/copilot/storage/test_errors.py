"""Logins that expire, refusals that last, and stores without a driver."""

import sys

import botocore.session
import fsspec
import pytest

from copilot import storage
from copilot.formats.table import write_table
from copilot.formats.task import TaskFile
from copilot.formats.types import Signature
from copilot.job.run import run_job
from tests.cli.shell import Shell
from tests.cluster.http_faults import Answer, s3_refusal
from tests.cluster.plugin import forget_s3_clients
from tests.waiting import until

LOGINS = [(400, "ExpiredToken"), (400, "InvalidToken"), (403, "RequestTimeTooSkewed")]
LASTING = [
    (400, "KMS.DisabledException"),
    (400, "AuthorizationHeaderMalformed"),
    (403, "InvalidObjectState"),
    (403, "AccessDenied"),
    (409, "NeverHeardOf"),
]


class Login:
    """Credentials in a file, and none in the environment."""

    def __init__(self, cluster, folder, monkeypatch):
        self.path = folder / "credentials"
        self.key, self.secret = (
            cluster.environment[f"AWS_{n}"] for n in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY")
        )
        monkeypatch.delenv("AWS_ACCESS_KEY_ID")
        monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
        monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(self.path))
        self.renew()
        forget_s3_clients()

    def write(self, **settings):
        lines = "".join(f"{name} = {value}\n" for name, value in settings.items())
        storage.write_bytes(str(self.path), f"[default]\n{lines}".encode())

    def renew(self):
        self.write(aws_access_key_id=self.key, aws_secret_access_key=self.secret)


@pytest.fixture
def login(cluster, tmp_path, monkeypatch):
    return Login(cluster, tmp_path, monkeypatch)


def test_each_code_is_waited_for_or_named_even_if_a_head_hides_it(cluster, s3_faults):
    storage.write_bytes(url := f"{cluster.prefix}/file", b"x")
    expected = {answer: (storage.StorageUnavailable, f"new login.*{answer[1]}") for answer in LOGINS}
    expected |= {answer: (storage.StorageRefused, answer[1]) for answer in LASTING}
    expected |= {(507, "NeverHeardOf"): (storage.StorageUnavailable, "out of reach")}
    for answer, (kind, words) in expected.items():
        with s3_faults.rule(s3_refusal(*answer)), pytest.raises(kind, match=words):
            storage.exists(url)
    with (
        s3_faults.rule(s3_refusal(400, "KMS.ThrottlingException")),
        pytest.raises(storage.StorageUnavailable),
    ):
        storage.write_bytes(url, b"y")
    with s3_faults.rule(Answer(403), "HEAD", times=1), pytest.raises(storage.StorageUnavailable):
        storage.exists(url)
    assert storage.read_bytes(url) == b"x"


def test_a_login_that_fails_is_a_mistake_at_first_and_is_later_loaded_again(cluster, login, tmp_path):
    storage.write_bytes(url := f"{cluster.prefix}/file", b"x")
    sts = botocore.session.Session().create_client("sts", endpoint_url=cluster.s3_endpoint)
    session = sts.assume_role(RoleArn="arn:minio:iam:::role/any", RoleSessionName="test")["Credentials"]
    keys = {"aws_access_key_id": session["AccessKeyId"], "aws_secret_access_key": session["SecretAccessKey"]}
    for settings in (
        {},
        keys | {"aws_session_token": "stale"},
        {"credential_process": "false"},
        {"credential_process": tmp_path / "absent"},
    ):
        login.write(**settings)
        forget_s3_clients()
        with pytest.raises(storage.StorageRefused, match="credentials are absent or not valid"):
            storage.exists(url)
        storage.note_login_has_worked(url)
        with pytest.raises(storage.StorageUnavailable, match="waits for a new login"):
            storage.exists(url)
    login.write(**keys, aws_session_token=session["SessionToken"])
    assert storage.read_bytes(url) == b"x"


def test_a_resumed_map_waits_for_a_login_and_a_new_one_does_not(cluster, login, tmp_path):
    shell = Shell(tmp_path)
    script = "[ {{item}} = 0 ] || [ -e go ] || { touch began; sleep 100; }; echo {{item}}"
    try:
        flags = f"run --range 2 --dir run --output-prefix {cluster.prefix}"
        first = shell.start(flags, "sh", "-c", script)
        until((tmp_path / "began").exists)
        first.terminate()
        first.wait()
        (tmp_path / "go").touch()
        login.write()
        assert "credentials are absent" in shell.refused(
            f"run --range 1 --output-prefix {cluster.prefix}2", "true"
        )
        resumed = shell.start("resume run")
        assert "waits for a new login" in resumed.stderr.readline()
        login.renew()
        assert resumed.wait() == 0
        assert shell.status()["phase"] == "succeeded"
    finally:
        shell.close()


@pytest.mark.parametrize("follows_success", [False, True])
def test_a_job_waits_for_its_inputs_login_only_after_a_success(cluster, s3_faults, tmp_path, follows_success):
    storage.write_bytes(url := f"{cluster.prefix}/file", b"x")
    write_table(str(tmp_path), Signature.parse({"item": "file"}, {}).inputs, {}, [{"item": url}])
    forget_s3_clients()
    s3_faults.rule(s3_refusal(400, "ExpiredToken"), times=1)
    [record] = run_job(str(tmp_path), TaskFile("uid", ["true"], {}), [(0, 0)], follows_success).values()
    assert ("ExpiredToken" in getattr(record, "cause", "")) is not follows_success


@pytest.mark.parametrize(("protocol", "driver", "extra"), [("gs", "gcsfs", "gcs"), ("az", "adlfs", "azure")])
def test_a_store_without_its_driver_names_the_extra(protocol, driver, extra, cli, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, driver, None)
    monkeypatch.setattr(sys.modules["fsspec.registry"], "registry", {})
    with pytest.raises(ImportError):
        fsspec.get_filesystem_class(protocol)
    assert f"arraynode[{extra}]" in cli.refused(f"run --range 1 --output-prefix {protocol}://b/run", "true")

    write_table(
        prefix := str(tmp_path / "data"),
        Signature.parse({"item": "file"}, {}).inputs,
        {},
        [{"item": f"{protocol}://b/f"}],
    )
    for place in (prefix, f"{protocol}://b/run"):
        [record] = run_job(place, TaskFile("uid", ["true"], {}), [(0, 0)]).values()
        assert (record.verdict, record.cause.endswith(f"--build-arg EXTRAS={extra}")) == ("fatal", True)
