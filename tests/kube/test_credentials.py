import json
import ssl
import subprocess
from contextlib import closing

import pytest

from arraynode.kube import credentials
from arraynode.kube.client import ApiError, Client, NoLogin, Unreachable
from arraynode.kube.refusals import read_error
from copilot.limits.refusals import RefusalKind
from tests.kube.api_server import ApiServer
from tests.kube.logins import Plugin, set_user
from tests.waiting import until


@pytest.fixture(autouse=True)
def no_pause_between_loads(monkeypatch):
    monkeypatch.setattr(credentials, "RETRY_SECONDS", 0)


def token_sent(api, client):
    client.request("GET", "/api/v1/pods")
    return api.requests[-1]["headers"]["Authorization"].split()[1]


def test_a_token_file_is_read_again_and_its_last_token_serves_while_it_is_away(api, tmp_path, monkeypatch):
    monkeypatch.setattr(credentials, "RELOAD_SECONDS", 0)
    (file := tmp_path / "token").write_text("one\n")
    set_user(api.kubeconfig, {"tokenFile": "token"})
    client = Client(api.kubeconfig)
    assert token_sent(api, client) == "one"
    file.write_text("two")
    assert token_sent(api, client) == "two"
    file.unlink()
    assert token_sent(api, client) == "two"


def test_a_rotated_service_account_token_is_read_after_a_refusal(tmp_path, monkeypatch):
    for name, target in {"token": "SERVICE_TOKEN_FILENAME", "ca": "SERVICE_CERT_FILENAME"}.items():
        (tmp_path / name).write_text("one")
        monkeypatch.setattr(f"kubernetes.config.incluster_config.{target}", str(tmp_path / name))
    monkeypatch.setattr(credentials, "_OWN_NAMESPACE", tmp_path / "ca")
    variables = {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "KUBERNETES_SERVICE_PORT": "1", "KUBECONFIG": ""}
    for name, value in (variables | {"HOME": str(tmp_path)}).items():
        monkeypatch.setenv(name, value)
    source = credentials.Credentials(None, None)
    (tmp_path / "token").write_text("two")
    source.note_refused(source.current())
    assert source.current().headers == (("authorization", "bearer two"),)


def test_a_plugin_runs_again_only_on_expiry_or_after_a_refusal(api, tmp_path):
    plugin = Plugin(tmp_path)
    set_user(api.kubeconfig, plugin.user)
    plugin.give(token="one", expirationTimestamp="2001-01-01T00:00:00Z")
    client = Client(api.kubeconfig)
    plugin.give(token="two")
    assert token_sent(api, client) == "two"
    plugin.give(token="three")
    assert token_sent(api, client) == "two"
    api.faults["list"] = [(401, {})]
    assert token_sent(api, client) == "three"


def test_a_plugins_certificate_is_renewed_on_expiry(tmp_path):
    tls, plugin, given = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), Plugin(tmp_path), {}
    tls.verify_mode = ssl.CERT_REQUIRED
    for name in ("one", "two"):
        cert, key = tmp_path / f"{name}.crt", tmp_path / f"{name}.key"
        flags = f"req -x509 -nodes -newkey ed25519 -subj /CN={name} -addext subjectAltName=IP:127.0.0.1"
        subprocess.run(
            ["openssl", *flags.split(), "-out", cert, "-keyout", key], check=True, capture_output=True
        )
        tls.load_verify_locations(cert)
        given[name] = {"clientCertificateData": cert.read_text(), "clientKeyData": key.read_text()}
    tls.load_cert_chain(cert, key)
    with closing(ApiServer(tmp_path, tls)) as api:
        config = json.loads(api.kubeconfig.read_text().replace("http:", "https:"))
        config["clusters"][0]["cluster"]["certificate-authority"] = str(cert)
        api.kubeconfig.write_text(json.dumps(config))
        set_user(api.kubeconfig, plugin.user)
        plugin.give(**given["one"], expirationTimestamp="2001-01-01T00:00:00Z")
        client = Client(api.kubeconfig)
        for name, status in given.items():
            plugin.give(**status, expirationTimestamp="2001-01-01T00:00:00Z")
            client.request("GET", "/api/v1/pods")
            assert api.requests[-1]["connection"].getpeercert()["subject"] == ((("commonName", name),),)


@pytest.mark.parametrize("status", [None, {}, {"token": "sesame\nsesame"}, {"clientKeyData": "sesame"}])
def test_a_failing_plugin_sends_nothing_and_is_not_quoted(api, tmp_path, caplog, capfd, status):
    plugin = Plugin(tmp_path)
    set_user(api.kubeconfig, plugin.user)
    if status is not None:
        plugin.give(**status)
    client = Client(api.kubeconfig)
    with pytest.raises(NoLogin) as error:
        token_sent(api, client)
    assert (read_error(error.value).kind, api.requests) == (RefusalKind.LOGIN, [])
    assert "sesame" not in f"{error.value} {caplog.text} {capfd.readouterr()}"
    plugin.give(token="one")
    assert token_sent(api, client) == "one"


def test_a_plugin_that_does_not_answer_is_named(api, tmp_path, monkeypatch):
    plugin = Plugin(tmp_path)
    set_user(api.kubeconfig, plugin.user)
    client = Client(api.kubeconfig)
    plugin.give(token="one")
    plugin.hold.touch()
    with monkeypatch.context() as patch, pytest.raises(Unreachable) as error:  # noqa: PT012
        patch.setattr(credentials, "PLUGIN_SECONDS", 0.05)
        token_sent(api, client)
    plugin.hold.unlink()
    assert read_error(error.value).reason == credentials.SLOW_PLUGIN
    assert until(lambda: token_sent(api, client)) == "one"


def test_a_new_login_cannot_move_a_client_to_another_context_or_server(api):
    client = Client(api.kubeconfig)
    config = json.loads(api.kubeconfig.read_text()) | {"current-context": "another"}
    api.kubeconfig.write_text(json.dumps(config))
    set_user(api.kubeconfig, {"token": "new"})
    api.faults["list"] = [(401, {})]
    assert token_sent(api, client) == "new"
    config["clusters"][0]["cluster"]["server"] += "/other"
    api.kubeconfig.write_text(json.dumps(config))
    api.faults["list"] = [(401, {})]
    with pytest.raises(NoLogin, match="names another server"):
        token_sent(api, client)


def test_a_refused_login_is_tried_only_once_more(api):
    api.always["list"] = 401, {}
    with pytest.raises(ApiError):
        token_sent(api, Client(api.kubeconfig))
    assert len(api.requests) == 2
