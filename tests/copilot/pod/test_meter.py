import sys

import pytest

from tests.cli.test_usage import HOLD, MIB, SPIN

pytestmark = pytest.mark.cluster


def test_each_attempt_of_a_slot_has_its_own_figures_even_if_it_fails(rig):
    forks = "import os, time; held = b'x' * (60 << 20); os.fork(); time.sleep(0.8)"
    scripts = [f"hold 80 0.6; {SPIN}", "hold 20 0.6; exit 3", f'{sys.executable} -Sc "{forks}"']
    rig.run(["sh", "-c", f'{HOLD}; eval "$0"', "{{item}}"], scripts)
    spans = [rig.record(index).span for index in range(3)]
    assert [each.peak_memory_bytes / MIB for each in spans] == pytest.approx([80, 20, 65], rel=0.2)
    assert spans[1].cpu_seconds < 0.28 <= spans[0].cpu_seconds
