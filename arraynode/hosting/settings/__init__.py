"""The record that is stored beside a map's spec, in one kind for each executor that a user can name."""

from arraynode.hosting.settings.agents import AgentSettings
from arraynode.hosting.settings.kubernetes import PodSettings
from arraynode.hosting.settings.local import LocalSettings
from arraynode.hosting.settings.record import RunSettings
from arraynode.hosting.settings.slurm import SlurmSettings

NAMED: dict[str, type[RunSettings]] = {
    kind.traits.name: kind for kind in (LocalSettings, PodSettings, SlurmSettings, AgentSettings)
}
