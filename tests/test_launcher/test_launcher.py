"""hvdrun and hvd_tf.run, with the real mpirun."""

import json
import re
import signal
import sys
import time

import pytest
from harness.launch import ROOT, Hvdrun

from hvd_tf._launcher import hosts, output

pytestmark = pytest.mark.legs("tf1.15", "latest")

PYTHON = [sys.executable, "-c"]
PLACE = "import hvd_tf as h, socket; h.init()\n"
PLACE += "print(h.rank(), socket.gethostname(), h.allgather_object(1))"


def hvdrun(*arguments, layout=1, **options):
    with Hvdrun(layout, arguments, **options) as job:
        return job.wait(60), job.output


def lines_of(rank, text, stream="stdout"):
    return re.findall(rf"^\[{rank}\]<{stream}>:(.*)$", text, re.M)


def test_arguments_and_variables_arrive_unchanged():
    words = ["a b", "it's", '"q"', "", ":", "$HOME `id` *", "-np", "é\nx", "--verbose"]
    program = "import json, os, sys; e = os.environ\n"
    program += (
        "print(json.dumps([sys.argv[1:], e['ODD'], e['HOROVOD_RANK'], e['HOROVOD_LOCAL_SIZE']]))"
    )
    env = {"ODD": "a 'b' $c", "HOROVOD_RANK": "7"}
    for layout, where in [(1, []), ("1+1", ["-H", "alpha,beta"])]:
        status, text = hvdrun("-np", 2, *where, *PYTHON, program, *words, layout=layout, env=env)
        assert status == 0, text
        for rank in range(2):
            assert json.loads(*lines_of(rank, text)) == [
                words,
                env["ODD"],
                str(rank),
                "1" if where else "2",
            ]


@pytest.mark.parametrize("layout", ["2+1"])
def test_two_hosts_from_a_hostfile(layout, tmp_path):
    (tmp_path / "hosts").write_bytes(b"# ours\r\n\r\nALPHA slots=2  # first\r\nbeta:4\r\n")
    flags = ["-np", 3, "--hostfile", tmp_path / "hosts", "-p", 2222, "-i", "my key"]
    with Hvdrun(layout, [*flags, *PYTHON, PLACE]) as job:
        assert job.wait(60) == 0, job.output
        assert "-p\n2222\n-i\nmy key\n" in job.ssh_log.read_text()
        for rank, host in enumerate(["alpha", "alpha", "beta"]):
            assert lines_of(rank, job.output) == [f"{rank} {host} [1, 1, 1]"]


@pytest.mark.parametrize("layout", ["1+1"])
def test_a_host_that_cannot_be_reached(layout):
    status, text = hvdrun("-np", 2, "-H", "alpha,nowhere", "true", layout=layout)
    assert status == 1 and re.search("ssh cannot reach.*\n  nowhere: ", text), text


@pytest.mark.parametrize("start", ["", "import hvd_tf; hvd_tf.init()"], ids=["early", "after init"])
@pytest.mark.parametrize(
    "end, expected", [("sys.exit(7)", 7), ("os.kill(os.getpid(), 9)", 137), ("1 / 0", 1)]
)
def test_the_status_is_the_failing_ranks(start, end, expected):
    program = f"import os, sys, time\n{start}\n"
    program += f"if os.environ['HOROVOD_RANK'] == '1': {end}\ntime.sleep(600)"
    status, text = hvdrun("-np", 3, *PYTHON, program)
    assert status == expected, text


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_the_job_ends_with_the_launcher(number):
    with Hvdrun(1, ["-np", 2, *PYTHON, "import time; print('up'); time.sleep(600)"]) as job:
        job.wait_for("up", count=2)
        job.process.send_signal(number)
        time.sleep(2 * (number == signal.SIGKILL))
        assert job.wait(20) != 0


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
        sorter = output.Sorter(0)
        lines = [line for data in (stream[:cut], stream[cut:], b"") for line in sorter.feed(data)]
        assert lines == [(1, b"x\n"), (0, b"abc\n"), (None, b"mpirun's\n"), (1, b"y\n")]


def test_flags_win_over_the_config_file_and_tuning_gets_one_notice(tmp_path):
    config = "controller: Gloo\nparams:\n  cache_capacity: 9\nother: 1\n"
    config += "stall_check:\n  enabled: false\n  warning_time_seconds: 5\n"
    (tmp_path / "c.yaml").write_text(config)
    flags = [
        "--stall-check-warning-time-seconds",
        9,
        "--config-file",
        tmp_path / "c.yaml",
        "--fusion-thr",
        3,
        "--no-autotune",
        "--log-level",
        "debug",
        "-prefix-timestamp",
    ]
    status, text = hvdrun(
        "-np",
        1,
        *flags,
        "sh",
        "-c",
        "echo $HOROVOD_STALL_CHECK_TIME_SECONDS $HOROVOD_STALL_CHECK_DISABLE",
    )
    assert status == 0 and re.search(r"\d\d:\d\d \d{4}\[0\]<stdout>:9.0 1\n", text), text
    (notice,) = re.findall("hvdrun: .*", text)
    assert all(flag in notice for flag in ["--cache-capacity", "--fusion-threshold-mb", "--gloo"])


@pytest.mark.parametrize(
    "flags, expected, message",
    [
        ("true", 2, "with -np"),
        ("-np 2", 2, "give the command"),
        ("-np 3 -H localhost:2 true", 1, "3 processes .* 2 slots"),
        ("-np 1 --min-np 1 true", 1, "does not support elastic"),
        ("-np 1 --cycle-time-ms -1 true", 1, "must not be negative"),
        ("-np 1 no-such-program", 127, "no-such-program: not found"),
        ("-cb", 0, r"Horovod v0.28.1:\n\nAvailable Frameworks:\n"),
    ],
)
def test_messages(flags, expected, message):
    status, text = hvdrun(*flags.split())
    assert status == expected and re.search(message, text), text


@pytest.mark.parametrize(
    "text",
    [
        "a slots=2\nb slots=1",
        "\ufeffA:2\r\n\r\n# c\r\nb\r\n",
        "a\nb\na\n",
        " a\tSLOTS = 2 max_slots=9 #x\nb : 1",
    ],
)
def test_hostfiles_as_people_write_them(text, tmp_path):
    (tmp_path / "hosts").write_bytes(text.encode())
    assert list(hosts.from_file(tmp_path / "hosts").items()) == [("a", 2), ("b", 1)]


@pytest.mark.parametrize(
    "content, message",
    [
        (b"a\nb 2", "line 2: .*'b 2'"),
        (b"-oProxy", "line 1"),
        (b"a;id", "line 1"),
        (b"# none", "no host"),
        ("a".encode("utf-16"), "UTF-8"),
        (b"a\n" * 2**22, "limit"),
    ],
    ids=range(6),
)
def test_bad_hostfiles(content, message, tmp_path):
    (tmp_path / "hosts").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        hosts.from_file(tmp_path / "hosts")


@pytest.mark.parametrize("layout", [1, "1+1"])
def test_run(layout):
    where = [] if layout == 1 else ["alpha:1,beta:1"]
    with Hvdrun(
        layout, [ROOT / "tests/programs/run_function.py", *where], command=[sys.executable]
    ) as job:
        assert job.wait(90) == 0 and "all is well" in job.output, job.output
