"""The ranks' output under hvdrun."""

import pytest
from harness.launch import Hvdrun

from hvd_tf._launcher import output
from test_launcher.common import PYTHON, hvdrun, lines_of

pytestmark = pytest.mark.legs("tf1.15", "latest", "openmpi5")


def test_output_lines_stay_whole_and_reach_files(tmp_path):
    program = "import os\nr = os.environ['HOROVOD_RANK'].encode()\n"
    program += "for _ in range(50): os.write(1, r * 9000 + b'\\n')\n"
    program += "os.write(2, b'10%\\r\\xff last')"
    status, text = hvdrun("-np", 2, "--output-filename", tmp_path, *PYTHON, program)
    assert status == 0
    for rank in range(2):
        assert lines_of(rank, text) == [str(rank) * 9000] * 50
        prefix = b"[%d]<stderr>:" % rank
        saved = (tmp_path / f"rank.{rank}" / "stderr").read_bytes()
        assert saved == prefix + b"10%\r" + prefix + b"\xff last\n"


def test_pieces_of_lines_are_sorted_wherever_the_reads_end():
    stream = b"[1,0]<stdout>:ab[1,1]<stdout>:x\n[1,0]<stdout>:c\nmpirun's\n[1,1]<stdout>:y"
    for cut in range(1, len(stream)):
        demultiplexer = output.Demultiplexer(0)
        lines = [
            line for data in (stream[:cut], stream[cut:], b"") for line in demultiplexer.feed(data)
        ]
        assert lines == [(1, b"x\n"), (0, b"abc\n"), (None, b"mpirun's\n"), (1, b"y\n")]


def test_a_progress_bar_shows_its_latest_update(tmp_path):
    """Each rank waits for the test to see one update before it writes the next."""
    program = "import os, sys, time\nfor step in range(2):\n"
    program += "    os.write(2, b'\\r%d0%% [00:01]' % step)\n"
    program += "    while not os.path.exists(f'{sys.argv[1]}/{step}'): time.sleep(0.01)\n"
    program += "os.write(2, b' done\\n')"
    with Hvdrun(1, ["-np", 2, "--output-filename", tmp_path, *PYTHON, program, tmp_path]) as job:
        for step in range(2):
            for rank in range(2):
                job.wait_for(f"[{rank}]<stderr>:{step}0% [00:01]", 30)
            (tmp_path / str(step)).touch()
        assert job.wait(30) == 0
        assert all(line.count("<stderr>:") == 1 for line in job.output.splitlines()), job.output
    saved = (tmp_path / "rank.1" / "stderr").read_bytes().replace(b"[1]<stderr>:", b">")
    assert saved == b">\r>00% [00:01]\r>10% [00:01] done\n"


@pytest.mark.legs("tf1.15")
def test_a_full_disk_does_not_end_the_job(tmp_path):
    (tmp_path / "rank.0").mkdir()
    (tmp_path / "rank.0" / "stdout").symlink_to("/dev/full")
    status, text = hvdrun("-np", 2, "--output-filename", tmp_path, "seq", 3)
    assert status == 0 and lines_of(0, text) == lines_of(1, text) == ["1", "2", "3"], text
    assert text.count("No space left on device") == 1
    assert (tmp_path / "rank.1" / "stdout").read_text().count("\n") == 3
