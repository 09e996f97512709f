import json

import fsspec
import pytest


def run_pod(cluster, image, script, secret):
    container = {
        "name": "main",
        "image": image,
        "command": ["/bin/busybox", "sh", "-ec", script],
        "envFrom": [{"secretRef": {"name": secret}}],
    }
    spec = {"restartPolicy": "Never", "containers": [container]}
    cluster.apply({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "probe"}, "spec": spec})
    ended = "--for=jsonpath={.status.containerStatuses[0].state.terminated.reason}"
    cluster.kubectl("wait", "pod/probe", ended, "--timeout=120s")
    return cluster.kubectl("logs", "probe")


def test_the_copilot_image_is_not_root_has_both_commands_and_reaches_storage_by_proxy(cluster, s3_proxy):
    with fsspec.open(f"{cluster.prefix}/greeting", "w") as file:
        file.write("hello")
    script = f"""
        id -u
        arraynode --help >/dev/null
        arraynode-copilot --help >/dev/null
        echo $AWS_ENDPOINT_URL
        python -c 'import s3fs; print(s3fs.S3FileSystem().cat("{cluster.prefix}/greeting").decode())'
    """
    log = run_pod(cluster, cluster.copilot_image, script, s3_proxy.storage_secret)
    assert log.split() == ["65532", s3_proxy.url, "hello"]


def test_the_api_server_can_be_put_out_of_reach(cluster, api_proxy):
    def version():
        return json.loads(cluster.kubectl("--kubeconfig", api_proxy.kubeconfig, "get", "--raw", "/version"))

    before = version()
    api_proxy.cut()
    with pytest.raises(RuntimeError, match="refused"):
        version()
    assert cluster.pods() == []
    api_proxy.restore()
    assert version() == before


def test_the_webhook_refuses_for_a_while_and_then_injects(cluster, webhook):
    create = ["run", "p", "--image=none", "--dry-run=server", "--output=jsonpath={.spec.containers[*].name}"]
    webhook.refusals = 1
    webhook.inject("mesh", "true", first=True)
    with pytest.raises(RuntimeError, match="denied the request: the injector is not ready"):
        cluster.kubectl(*create)
    assert cluster.kubectl(*create) == "mesh p"
