from operator import attrgetter

import pytest

from arraynode import ArraySpec
from arraynode.hosting.settings import NAMED


@pytest.mark.parametrize("name", NAMED)
def test_settings_agree_with_the_traits_of_their_executor(name, api, tmp_path, monkeypatch):
    """They repeat those because a reader may have no kubeconfig, Slurm or gRPC to open the executor with."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KUBECONFIG", str(api.kubeconfig))
    monkeypatch.setenv("PATH", str(tmp_path))
    (tmp_path / "agents.yaml").write_text("agent-service: {}")
    settings = NAMED[name](cwd=str(tmp_path), **({"agents": "agents.yaml"} if name == "agent" else {}))
    repeated = attrgetter("name", "needs_uploads", "has_slots", "outlives_host")
    with settings.open(ArraySpec(name="m", size=0)) as executor:
        assert repeated(settings.traits) == repeated(executor.traits)
