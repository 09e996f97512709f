"""Logins that expire and refusals that pass, against the real API server."""

import json
from pathlib import Path

import pytest

from arraynode.kube.client import ApiError, Client, api_path, pods_path
from arraynode.kube.refusals import read_error
from copilot.limits.refusals import RefusalKind
from tests.cli.pods import HELD, Pods
from tests.cluster.http_faults import Answer, api_refusal
from tests.cluster.plugin import read_kubeconfig
from tests.kube.logins import Plugin, set_user
from tests.waiting import until

PAGE_NOT_FOUND = Answer(404, "<html>Not Found</html>", {"Content-Type": "text/html"})


class Account:
    """A service account that may use pods. Each of its tokens lives until `expire`."""

    def __init__(self, cluster):
        self._cluster, self._tokens = cluster, 0
        cluster.kubectl("create", "role", "pods", "--verb=*", "--resource=pods,pods/log")
        cluster.kubectl(
            "create", "rolebinding", "pods", "--role=pods", f"--serviceaccount={cluster.namespace}:default"
        )

    def token(self):
        self._tokens += 1
        self._cluster.kubectl("create", "secret", "generic", name := f"login-{self._tokens}")
        bound = "--bound-object-kind=Secret", f"--bound-object-name={name}"
        return self._cluster.kubectl("create", "token", "default", "--duration=10m", *bound).strip()

    def expire(self):
        self._cluster.kubectl("delete", "secret", f"login-{self._tokens}")


@pytest.fixture
def kubeconfig(cluster, tmp_path, monkeypatch):
    (path := tmp_path / "kubeconfig").write_text(json.dumps(read_kubeconfig(cluster)[0]))
    monkeypatch.setenv("KUBECONFIG", str(path))
    return path


def whoami(client):
    path = api_path("authentication.k8s.io/v1", "selfsubjectreviews")
    return client.request("POST", path, {})["status"]["userInfo"]


def refusal_of(client, cluster):
    try:
        client.request("GET", pods_path(cluster.namespace))
    except ApiError as error:
        return read_error(error)


def test_impersonation_reaches_the_server(kubeconfig):
    [entry] = json.loads(kubeconfig.read_text())["users"]
    extra = {"example.com/scopes": ["read", "write"]}
    forms = {"as": "zoë", "as-uid": "7", "as-groups": ["a", "b, c"], "as-user-extra": extra}
    set_user(kubeconfig, entry["user"] | forms)
    groups = ["a", "b, c", "system:authenticated"]
    assert whoami(Client()) == {"username": "zoë", "uid": "7", "groups": groups, "extra": extra}


def test_a_wrong_login_fails_a_new_map_at_once(cli, cluster, kubeconfig):
    set_user(kubeconfig, {})
    assert refusal_of(Client(), cluster).kind is RefusalKind.LOGIN
    set_user(kubeconfig, {"token": "sesame"})
    stderr = cli(f"{Pods(cli, cluster).plain} --range 2", "true", code=1).stderr
    assert ("log in again" in stderr, "sesame" in stderr) == (True, False)


def test_a_map_outlives_its_logins_and_its_abort_waits_for_one(cli, cluster, kubeconfig, tmp_path):
    pods, account, plugin = Pods(cli, cluster), Account(cluster), Plugin(tmp_path)
    set_user(kubeconfig, {"tokenFile": "token"})
    (tmp_path / "token").write_text(account.token())
    runner = pods.start(f"{pods.plain} --range 2 -j 1", HELD)
    until(pods.names, pause_seconds=0.5)
    account.expire()
    [first] = pods.running(1)
    # The server remembers a good token for ten seconds.
    until(lambda: refusal_of(Client(), cluster), pause_seconds=0.5)
    pods.go(first)
    pods.waits_for(runner, "log in again")
    (tmp_path / "token").write_text(token := account.token())
    until(lambda: pods.names() not in ([], [first]), pause_seconds=0.5)
    runner.kill()

    set_user(kubeconfig, plugin.user)
    resumed = cli.start("resume run")
    pods.waits_for(resumed, "credential plugin fails")
    abort = cli.start("abort run")
    assert "credential plugin fails" in abort.stderr.readline()
    assert (abort.poll(), len(pods.names())) == (None, 1)
    set_user(kubeconfig, {"token": token})
    printed = pods.ended(abort) + pods.ended(resumed, code=1)
    assert [result["phase"].lower() for result in cli.results()] == ["succeeded", "aborted"]
    stored = [path.read_text(errors="replace") for path in Path(cli.cwd, "run").rglob("*") if path.is_file()]
    assert not [text for text in (*printed, *stored) if token in text or "sesame" in text]


def test_passing_refusals_of_every_request_cost_nothing(cli, cluster, api_faults):
    not_ready = api_refusal(403, "Forbidden", 'pods "p" is forbidden: not yet ready to handle request')
    denied = api_refusal(400, "", 'admission webhook "w" denied the request: try later')
    rules = [api_faults.rule(fault, "POST", times=1) for fault in (not_ready, denied, PAGE_NOT_FOUND)]
    rules += [api_faults.rule(fault, "DELETE", times=1) for fault in (not_ready, PAGE_NOT_FOUND)]
    rules += [api_faults.rule(PAGE_NOT_FOUND, "GET", path, times=1) for path in ("limit=", "watch=", "/log")]
    pods = Pods(cli, cluster)
    stdout, _ = pods.ended(pods.start(f"{pods.plain} --range 1", "echo whole"))
    assert (stdout, pods.attempts()) == ("whole\n", [1])
    assert [rule.hits for rule in rules] == [1] * len(rules)


def test_only_the_api_server_can_say_that_an_object_is_gone(cluster, api_faults):
    client, path = Client(), pods_path(cluster.namespace, "absent")
    assert (client.get(path), client.delete(path, "uid")) == (None, False)
    with api_faults.rule(PAGE_NOT_FOUND):
        for request in (lambda: client.get(path), lambda: client.delete(path, "uid")):
            with pytest.raises(ApiError):
                request()


def test_any_text_is_applied(cluster):
    text = "".join(map(chr, [*range(0x3000), *range(0xFDD0, 0x10010), 0x1F600, 0x10FFFF])) + " \x85 \u2028 "
    body = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "text"}}
    body["data"] = {"text": text, "lone": "a\udcff\\\ud800"}
    saved = Client().apply(api_path("v1", "configmaps", cluster.namespace, "text"), body, "test")
    assert saved["data"] == {"text": text, "lone": "a\\udcff\\\\ud800"}
