from operator import attrgetter

import pytest

from arraynode import ArraySpec
from arraynode.hosting.executors import kind_of
from arraynode.hosting.plan import Cluster, Plan, Slurm


@pytest.mark.parametrize(
    "settings", [{}, {"cluster": Cluster()}, {"slurm": Slurm()}, {"agents": "agents.yaml"}]
)
def test_a_row_agrees_with_the_traits_of_its_executor(settings, api, tmp_path, monkeypatch):
    """A row repeats them because a reader may have no kubeconfig, Slurm or gRPC to open the executor with."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KUBECONFIG", str(api.kubeconfig))
    monkeypatch.setenv("PATH", str(tmp_path))
    (tmp_path / "agents.yaml").write_text("agent-service: {}")
    plan = Plan(spec=ArraySpec(name="m", size=0), items_digest="", cwd=str(tmp_path), **settings)
    repeated = attrgetter("needs_uploads", "has_slots", "outlives_host")
    with kind_of(plan).open(plan, "") as executor:
        assert repeated(kind_of(plan)) == repeated(executor.traits)
