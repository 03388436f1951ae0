"""The bytes that a host keeps in flight, on a made-up clock. See tests/window.cc."""

import subprocess

import pytest
from harness.build import COMPILER, ENGINE
from harness.launch import TESTS

pytestmark = pytest.mark.legs("tf1.15")

MIB = 2**20
FULLY_OPEN = 8 * MIB


def usual(ms_for_a_chunk):
    """The least size, and three times what arrives in a round trip of 10 ms."""
    return pytest.approx(MIB + 3 * (MIB / 4) * 10 / ms_for_a_chunk, abs=2)


@pytest.fixture(scope="module")
def sizes_after(tmp_path_factory):
    program = tmp_path_factory.mktemp("window") / "window"
    subprocess.run([*COMPILER, f"-I{ENGINE}", TESTS / "window.cc", "-o", program], check=True)

    def run(*lines):
        text = "".join("{:d} {} {}\n".format(*line) for line in lines)
        output = subprocess.check_output([program], input=text, text=True, timeout=30)
        return list(map(int, output.split()))

    return run


def test_a_pause_opens_it_for_a_minute(sizes_after):
    steady, pause, half_a_minute = (True, 100, 4), (False, 1, 200), (False, 8000, 4)
    before, _, after, later = sizes_after(steady, pause, half_a_minute, half_a_minute)
    assert (before, after, later) == (usual(4), FULLY_OPEN, usual(4))


def test_a_late_first_chunk_is_no_pause(sizes_after):
    assert sizes_after((True, 100, 4), (True, 1, 500), (False, 100, 4))[-1] == usual(4)


def test_the_gaps_of_a_slow_link_are_no_pauses(sizes_after):
    assert sizes_after((True, 100, 300)) == [usual(300)]
