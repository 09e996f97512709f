import pytest

from tests.cli.pods import Pods


@pytest.fixture
def pods(cluster, cli):
    return Pods(cli, cluster)
