"""hvd_tf beside a script's own MPI messages, and its collectives on each MPI library."""

import pytest
from harness.launch import TESTS, run

pytestmark = pytest.mark.legs("tf1.15", "latest", "openmpi5")


def test_the_scripts_own_messages_are_left_alone():
    assert run(3, [TESTS / "programs" / "own_messages.py"], 60).count("all is well") == 3


@pytest.mark.legs("openmpi5")
@pytest.mark.parametrize("layout", [3, "2+1"])
def test_a_random_mix_of_collectives(layout):
    assert "300 collectives checked" in run(layout, [TESTS / "programs" / "soak.py", 300, layout])
