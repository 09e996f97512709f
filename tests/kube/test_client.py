import pytest

from arraynode.kube.client import ApiError, Client, Unreachable, items_of
from tests.kube.api_server import HANG_UP


def test_it_takes_the_namespace_and_the_token_of_the_kubeconfig_in_the_environment(api, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", str(api.kubeconfig))
    client = Client()
    assert client.request("GET", "/api/v1/pods")["items"] == []
    assert (client.namespace, api.requests[0]["headers"]["Authorization"]) == ("demo", "Bearer the-token")


@pytest.mark.parametrize(
    "text", ["", "[]", "just text", "users: {token: 'sesame", "contexts: 3\ncurrent-context: x"]
)
def test_a_bad_kubeconfig_is_named_and_not_quoted(tmp_path, text):
    (path := tmp_path / "config").write_text(text)
    with pytest.raises(ValueError, match=f"the kubeconfig {path} cannot be used") as error:
        Client(path)
    assert "sesame" not in str(error.value)


def test_a_missing_kubeconfig_or_context_is_named(api, tmp_path):
    with pytest.raises(ValueError, match=r"there is no kubeconfig at .*absent"):
        Client(tmp_path / "absent")
    with pytest.raises(ValueError, match="elsewhere"):
        Client(api.kubeconfig, "elsewhere")


def test_a_proxys_error_page_keeps_its_code_and_its_wait(api):
    api.faults["list"] = [(503, b"<html>", {"Retry-After": "7"})]
    with pytest.raises(ApiError) as error:
        Client(api.kubeconfig).request("GET", "/api/v1/pods")
    assert (error.value.code, error.value.retry_after_seconds, len(api.requests)) == (503, 7, 1)


def test_only_a_request_that_was_sent_may_have_taken_effect(api):
    api.faults["list"], client = [HANG_UP], Client(api.kubeconfig)
    with pytest.raises(Unreachable) as dropped:
        client.request("GET", "/api/v1/pods")
    api.close()
    with pytest.raises(Unreachable) as refused:
        client.request("GET", "/api/v1/pods")
    assert (dropped.value.sent, refused.value.sent) == (True, False)


@pytest.mark.parametrize(
    "body", [b"", b"<html>", [], {}, {"error": "log in"}, {"kind": "Status", "metadata": {}}]
)
def test_a_proxys_answer_with_status_200_is_no_object(api, body):
    api.add({"metadata": {"name": "a"}})
    api.always["get"] = (200, body)
    with pytest.raises(Unreachable):
        Client(api.kubeconfig).get("/api/v1/pods/a")


@pytest.mark.parametrize(
    "rest", [{}, {"items": {}}, {"items": ""}, {"items": 0}, {"items": [{}]}, {"rows": []}]
)
def test_only_a_list_or_null_counts_as_items(rest):
    with pytest.raises(Unreachable):
        items_of({"metadata": {}, **rest})
    assert items_of({"metadata": {}, "items": None}) == []
