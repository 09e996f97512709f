"""The fixtures of the cluster tests. A test that uses `cluster` gets the marker `cluster`.

The test cluster's addresses exist only in its network namespace. If any such test is selected, each
pytest process moves there before its first test, while no client has started a thread that would
stay outside. The other tests need only loopback, which works there too.
"""

import base64
import json
import os
import ssl

import pytest

from copilot.storage import errors as storage_errors
from tests.cluster.http_faults import FaultyHttp
from tests.cluster.provider import NoCluster, Provider
from tests.cluster.proxy import Proxy
from tests.cluster.sandbox import Sandbox
from tests.cluster.webhook import Webhook

CONNECTION = pytest.StashKey()


def pytest_configure(config):
    config.addinivalue_line("markers", "cluster: needs Kubernetes and S3")


def pytest_itemcollected(item):
    if "cluster_access" in getattr(item, "fixturenames", ()):
        item.add_marker("cluster")


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node):
    node.workerinput["cluster_owner"] = os.getpid()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_finish(session):
    config = session.config
    if config.option.collectonly or not any(item.get_closest_marker("cluster") for item in session.items):
        return
    owner = getattr(config, "workerinput", {}).get("cluster_owner", os.getpid())
    try:
        config.stash[CONNECTION] = Provider(owner).connect()
    except (NoCluster, RuntimeError) as error:
        config.stash[CONNECTION] = error


def pytest_unconfigure():
    Provider(os.getpid()).close()


@pytest.fixture(scope="session")
def cluster_access(pytestconfig):
    connection = pytestconfig.stash[CONNECTION]
    if isinstance(connection, NoCluster):
        pytest.skip(str(connection))
    if isinstance(connection, RuntimeError):
        pytest.fail(f"no cluster: {connection}", pytrace=False)
    return connection


@pytest.fixture
def cluster(cluster_access, monkeypatch):
    """A fresh namespace and bucket, with the environment set for the Kubernetes and S3 clients."""
    for name, value in cluster_access.environment.items():
        # The copy of PATH may predate what the test's other fixtures put on it.
        monkeypatch.setenv(name, value, prepend=os.pathsep if name == "PATH" else None)
    with Sandbox(cluster_access) as sandbox:
        forget_s3_clients()
        yield sandbox
    forget_s3_clients()


@pytest.fixture
def api_proxy(cluster, tmp_path_factory, monkeypatch):
    """A `Proxy` before the API server. KUBECONFIG is set to its `kubeconfig`."""
    config, server = read_kubeconfig(cluster)
    with Proxy(server["server"]) as proxy:
        yield route_api(proxy, config, tmp_path_factory, monkeypatch)


@pytest.fixture
def api_faults(cluster, tmp_path_factory, monkeypatch):
    """A `FaultyHttp` before the API server. KUBECONFIG is set to its `kubeconfig`, a file of JSON."""
    config, server = read_kubeconfig(cluster)
    tls = ssl.create_default_context(cadata=base64.b64decode(server["certificate-authority-data"]).decode())
    with FaultyHttp(server["server"], tls) as proxy:
        yield route_api(proxy, config, tmp_path_factory, monkeypatch)


@pytest.fixture
def s3_proxy(cluster, monkeypatch):
    """A `Proxy` before S3. AWS_ENDPOINT_URL is set to it, and pods use it through its `storage_secret`."""
    with Proxy(cluster.s3_endpoint) as proxy:
        yield route_s3(proxy, cluster, monkeypatch)


@pytest.fixture
def s3_faults(cluster, monkeypatch):
    """As `s3_proxy`, with a `FaultyHttp`."""
    with FaultyHttp(cluster.s3_endpoint) as proxy:
        yield route_s3(proxy, cluster, monkeypatch)


def read_kubeconfig(cluster):
    config = json.loads(cluster.kubectl("config", "view", "--minify", "--flatten", "--output=json"))
    return config, config["clusters"][0]["cluster"]


def route_api(proxy, config, tmp_path_factory, monkeypatch):
    config["clusters"][0]["cluster"]["server"] = proxy.url
    path = tmp_path_factory.mktemp("proxy") / "kubeconfig"
    path.write_text(json.dumps(config))
    proxy.kubeconfig = str(path)
    monkeypatch.setenv("KUBECONFIG", proxy.kubeconfig)
    return proxy


def route_s3(proxy, cluster, monkeypatch):
    proxy.storage_secret = "storage-by-proxy"
    cluster.apply(cluster.secret_for(proxy.storage_secret, proxy.url))
    monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
    forget_s3_clients()
    return proxy


@pytest.fixture
def webhook(cluster, tmp_path_factory):
    """A `Webhook` that the API server asks about each new pod of the test's namespace."""
    with Webhook(cluster, tmp_path_factory.mktemp("webhook")) as hook:
        yield hook


def forget_s3_clients():
    """fsspec reuses a client, with the endpoint that the environment named when it was made."""
    from s3fs import S3FileSystem

    S3FileSystem.clear_instance_cache()
    storage_errors._histories.clear()
