"""The hvdrun command, with the real mpirun."""

import json
import os
import re

import pytest

from test_launcher.common import PYTHON, hvdrun, lines_of

pytestmark = pytest.mark.legs("tf1.15", "latest", "openmpi5")


@pytest.mark.parametrize("layout, where", [(1, []), ("1+1", ["-H", "alpha,beta"])])
def test_arguments_and_variables_arrive_unchanged(layout, where):
    words = ["a b", "it's", '"q"', "", ":", "$HOME `id` *", "-np", "é\nx", "--verbose"]
    program = "import json, os, sys; e = os.environ\n"
    program += (
        "print(json.dumps([sys.argv[1:], e['ODD'], e['HOROVOD_RANK'], e['HOROVOD_LOCAL_SIZE']]))"
    )
    env = {"ODD": "a 'b' $c", "HOROVOD_RANK": "7"}
    status, text = hvdrun("-np", 2, *where, *PYTHON, program, *words, layout=layout, env=env)
    assert status == 0, text
    for rank in range(2):
        expected = [words, env["ODD"], str(rank), "1" if where else "2"]
        assert json.loads(*lines_of(rank, text)) == expected


@pytest.mark.parametrize("start", ["", "import hvd_tf; hvd_tf.init()"], ids=["early", "after init"])
@pytest.mark.parametrize(
    "end, expected", [("sys.exit(7)", 7), ("os.kill(os.getpid(), 9)", 137), ("1 / 0", 1)]
)
def test_the_status_is_the_failing_ranks(start, end, expected):
    program = f"import os, sys, time\n{start}\n"
    program += f"if os.environ['HOROVOD_RANK'] == '1': {end}\ntime.sleep(600)"
    status, text = hvdrun("-np", 3, *PYTHON, program)
    assert status == expected, text


def test_flags_win_over_the_config_file_and_tuning_gets_one_notice(tmp_path):
    config = "controller: Gloo\nparams:\n  cache_capacity: 9\nother: 1\n"
    config += "stall_check:\n  enabled: false\n  warning_time_seconds: 5\n"
    config += "  shutdown_time_seconds: '70'\n"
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
        "echo $HOROVOD_STALL_CHECK_TIME_SECONDS $HOROVOD_STALL_CHECK_DISABLE"
        " $HOROVOD_STALL_SHUTDOWN_TIME_SECONDS",
    )
    assert status == 0 and re.search(r"\d\d:\d\d \d{4}\[0\]<stdout>:9.0 1 70.0\n", text), text
    (notice,) = re.findall("hvdrun: .*", text)
    assert all(flag in notice for flag in ["--cache-capacity", "--fusion-threshold-mb", "--gloo"])


@pytest.mark.parametrize(
    "flags, expected, message",
    [
        ("true", 2, "with -np"),
        ("-np 2", 2, "give the command"),
        ("-np 3 -H localhost:2 true", 1, "3 processes .* 2 slots"),
        ("-np 2 -H a:1 b:1 true", 2, "put commas between the hosts.* -H a:1,b:1"),
        ("-np 4 -H a:1, b:1, c:1,d true", 2, "put commas between the hosts.* -H a:1,b:1,c:1,d\n"),
        ("-np 1 --min-np 2 true", 1, "but are 2, 1 and inf"),
        ("-np 1 --host-discovery-script false true", 1, "'false' exited with status 1"),
        ("-np 1 --cycle-time-ms -1 true", 1, "must not be negative"),
        ("-np 1 no-such-program", 127, "no-such-program: not found"),
        ("-cb", 0, r"Horovod v0.28.1:\n\nAvailable Frameworks:\n"),
    ],
)
@pytest.mark.legs("latest")
def test_messages(flags, expected, message):
    status, text = hvdrun(*flags.split())
    assert status == expected and re.search(message, text), text


def test_ranks_are_not_bound_and_ignore_an_outer_jobs_size():
    env = {"WORLD_SIZE": "4", "TORCHELASTIC_RUN_ID": "outer", "SLURM_STEP_NUM_TASKS": "3"}
    program = "import os, hvd_tf as h; h.init(); print(h.size(), len(os.sched_getaffinity(0)))"
    for size in (1, 2):
        status, text = hvdrun("-np", size, "--network-interfaces", "lo", *PYTHON, program, env=env)
        assert status == 0 and lines_of(0, text) == [f"{size} {len(os.sched_getaffinity(0))}"], text
