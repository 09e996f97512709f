import os
import signal
from contextlib import closing

import pytest
from hypothesis import HealthCheck, settings

from tests.cli.in_process import InProcess
from tests.cli.shell import Shell
from tests.kube.api_server import ApiServer

pytest_plugins = ["tests.cluster.plugin", "tests.cluster.slurm"]

IN_CI = os.environ.get("CI") == "true"

# Long by nature: they start flytekit's servers or programs, drive a browser, or soak.
SLOW = (
    "tests/cli/test_agent_runs.py",
    "tests/cli/test_retry_elsewhere.py",
    "tests/cli/test_soak.py",
    "tests/executors/agents/test_executor.py",
    "tests/executors/agents/test_registry.py",
    "tests/flyte/test_running.py",
    "tests/hosting/places/test_finished_maps.py::test_on_agents",
    "tests/report/html/test_in_browser.py",
)

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="session")
def no_ambient_cloud():
    """The clients of stores and of Kubernetes must never find a real account or ask a metadata address."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [
            name for name in os.environ if name.startswith(("AWS_", "AZURE_", "GOOGLE_", "KUBERNETES_"))
        ]:
            patch.delenv(name)
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("NO_GCE_CHECK", "true")
        patch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:9")
        patch.setenv("AWS_ACCESS_KEY_ID", "unused")
        patch.setenv("AWS_SECRET_ACCESS_KEY", "unused")
        for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "KUBECONFIG"):
            patch.setenv(name, os.devnull)
        yield


@pytest.fixture(autouse=True)
def signals_as_in_a_terminal():
    """`nohup` and a shell's `&` ignore signals, which children inherit, unlike a handler.

    flytekit takes over Ctrl-C as it is imported.
    """
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for number in (signal.SIGHUP, signal.SIGQUIT, signal.SIGTERM):
        if signal.getsignal(number) is signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


def pytest_itemcollected(item):
    if item.nodeid.startswith(SLOW):
        item.add_marker("slow")


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return refuse_skip_in_ci((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return refuse_skip_in_ci((yield))


def refuse_skip_in_ci(report):
    if IN_CI and report.skipped and not hasattr(report, "wasxfail"):
        _path, _line, reason = report.longrepr
        report.outcome = "failed"
        report.longrepr = f"nothing may be skipped in CI. {reason}"
    return report


@pytest.fixture
def cli(tmp_path, request):
    """The commands in a scratch folder: as calls, or as processes where a real cluster is the subject."""
    is_real = request.node.get_closest_marker("cluster")
    with closing(
        Shell(tmp_path) if is_real else InProcess(tmp_path, request.getfixturevalue("capfd"))
    ) as shell:
        yield shell


@pytest.fixture
def api(tmp_path):
    server = ApiServer(tmp_path)
    yield server
    server.close()
