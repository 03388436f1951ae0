"""The launcher with 2,000 hosts of 8 ranks. mpirun, ssh and Slurm are mocks, in one folder."""

import collections
import os
import re
import signal
import subprocess
import sys
import time

import pytest
from harness.launch import ROOT

from hvd_tf._core.bootstrap import pmi
from hvd_tf._launcher import hosts, plan

pytestmark = pytest.mark.legs("latest")

COUNT, SLOTS = 2000, 8
NAMES = [f"node{number:04}.rack.example" for number in range(COUNT)]
# Linux gives no process so high a number, so a signal to one reaches nothing.
FIRST_PID = 5_000_000
# Stands for a host: it answers to its short name, and logs the signals in place of sending them.
ON_HOST = """
uname() { echo "${host%%.*}"; }
kill() { echo "$host $*" >>"$FOLDER/signals"; }
sh() { eval "$2"; }
case $host in $UNREACHABLE) echo "no route" >&2; exit 255 ;; esac
"""
SSH = "#!/bin/sh\nwhile [ $# -gt 2 ]; do shift; done\nhost=$1\n" + ON_HOST + 'eval "$2"\n'
SRUN = "#!/bin/sh\nwhile [ $# -gt 4 ]; do shift; done\nhost=${1#*=}\n" + ON_HOST + 'eval "$4"\n'
# Reports every rank's start as our wrapper would, and its end once every host has had a signal.
MPIRUN = f"""#!{sys.executable}
import os, re, resource, sys, time
mark = re.search("hvdrun-[0-9a-f]{{16}}", sys.argv[-1])[0]
hostfile = sys.argv[sys.argv.index("--hostfile" if "--hostfile" in sys.argv else "-f") + 1]
names = re.findall(r"^(node\\d+)", open(hostfile).read(), re.M)
def report(words):
    for rank in range(len(names) * {SLOTS}):
        sys.stderr.write(f"[1,{{rank}}]<stderr>:{{mark}} {{words(rank)}}\\n")
    sys.stderr.flush()
report(lambda rank: f"start {{{FIRST_PID} + rank}} {{names[rank // {SLOTS}]}}")
time.sleep(0.5)
print("files", resource.getrlimit(resource.RLIMIT_NOFILE)[0])
print("concurrent", os.environ.get("OMPI_MCA_plm_rsh_num_concurrent"), "up", flush=True)
while open(os.environ["FOLDER"] + "/signals").read().count(os.environ["ENDS_ON"]) < len(names):
    time.sleep(0.1)
report(lambda rank: "exit 0")
"""
HVDRUN = """
import resource, sys
from hvd_tf._core.bootstrap.compat import Library
from hvd_tf._launcher import command, compat
resource.setrlimit(resource.RLIMIT_NOFILE, (1024, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
found = compat.Mpirun(sys.argv.pop(1), Library("", sys.argv.pop(1)))
compat.find = lambda python: found
command.main()
"""


def start(folder, banner, flags, **env):
    programs = dict(ssh=SSH, srun=SRUN, mpirun=MPIRUN, scontrol='#!/bin/sh\ncat "$FOLDER/names"\n')
    for name, text in programs.items():
        (folder / name).write_text(text)
        (folder / name).chmod(0o755)
    (folder / "names").write_text("\n".join(NAMES))
    (folder / "hostfile").write_text("".join(f"{name} slots={SLOTS}\n" for name in NAMES))
    (folder / "signals").touch()
    env.update(PATH=f"{folder}:{os.environ['PATH']}", FOLDER=str(folder), PYTHONPATH=str(ROOT))
    with open(folder / "log", "w") as log:
        return subprocess.Popen(
            [sys.executable, "-c", HVDRUN, folder / "mpirun", banner, *flags, "true"],
            env={"UNREACHABLE": "none", "ENDS_ON": "-TERM", **os.environ, **env},
            cwd=folder,
            stdout=log,
            stderr=log,
        )


def wait_for(process, condition):
    """If it gives up, the checks that follow fail."""
    deadline = time.monotonic() + 180
    while not condition() and process.poll() is None and time.monotonic() < deadline:
        time.sleep(0.1)


def finish(process, folder):
    try:
        return process.wait(180), (folder / "log").read_text()
    finally:
        process.kill()


SLURM = dict(SLURM_JOB_ID="1", SLURM_JOB_NODELIST="node[0000-1999]")
SLURM.update(SLURM_TASKS_PER_NODE=f"{SLOTS}(x{COUNT})")
FROM_FILE = ["-np", str(COUNT * SLOTS), "--hostfile", "hostfile"]


@pytest.mark.parametrize(
    "banner, flags, env",
    [("Open MPI v4.1", [], SLURM), ("MPICH", [*FROM_FILE, "--output-filename", "out"], {})],
    ids=["srun", "ssh"],
)
def test_sigterm_reaches_every_rank(banner, flags, env, tmp_path):
    process = start(tmp_path, banner, flags, HVD_TF_STOP_TIME_SECONDS="120", **env)
    wait_for(process, lambda: " up\n" in (tmp_path / "log").read_text())
    process.send_signal(signal.SIGTERM)
    status, text = finish(process, tmp_path)
    assert status == 143 and "killing" not in text and "did not reach" not in text, text
    assert int(re.search(r"files (\d+)", text)[1]) > 2 * COUNT
    assert f"concurrent {COUNT if env else None}" in text

    got = collections.defaultdict(list)
    for host, *words in map(str.split, (tmp_path / "signals").read_text().splitlines()):
        got[host].append(words)
    for number, name in enumerate(NAMES):
        pids = [str(FIRST_PID + number * SLOTS + slot) for slot in range(SLOTS)]
        assert got[name] == [["-URG", *pids], ["-TERM", *(f"-{pid}" for pid in pids)]]


def test_ranks_that_outlast_the_limit_are_all_killed(tmp_path):
    """SIGKILL falls due while the connections for SIGTERM are still being made."""
    process = start(tmp_path, "MPICH", FROM_FILE, HVD_TF_STOP_TIME_SECONDS="0.1", ENDS_ON="-KILL")
    wait_for(process, lambda: " up\n" in (tmp_path / "log").read_text())
    process.send_signal(signal.SIGTERM)
    status, text = finish(process, tmp_path)
    assert status == 143 and "30, 31] and 15968 more" in text and "did not reach" not in text, text
    lines = [line for line in (tmp_path / "signals").read_text().splitlines() if "-KILL" in line]
    assert sorted(lines) == [
        f"{name} -KILL " + " ".join(f"-{FIRST_PID + number * SLOTS + i}" for i in range(SLOTS))
        for number, name in enumerate(NAMES)
    ]


def test_the_report_of_many_unreachable_hosts_is_short(tmp_path):
    status, text = finish(start(tmp_path, "MPICH", FROM_FILE, UNREACHABLE="node1*"), tmp_path)
    assert status == 1 and f"{NAMES[1000]}: no route" in text, text
    assert text.endswith("and 980 more\n") and text.count("\n") == 22


def test_an_elastic_job_starts_a_worker_on_every_host(tmp_path):
    """In place of a supervisor, each host reports its name, and then that its worker has ended."""
    shell = tmp_path / "shell"
    shell.write_text(
        '#!/bin/sh\nread task\necho "started on $1"\necho "$1" >>"$FOLDER/signals"\n'
        'read _ <"$FOLDER/gate"\necho "@exit MA=="\n'
    )
    shell.chmod(0o755)
    os.mkfifo(tmp_path / "gate")
    flags = ["-np", str(COUNT), "--host-discovery-script", "cat names"]
    process = start(tmp_path, "MPICH", flags, OMPI_MCA_plm_rsh_agent=str(shell))
    wait_for(process, lambda: (tmp_path / "signals").read_text().count("\n") == COUNT)
    with open(os.open(tmp_path / "gate", os.O_RDWR), "w") as gate:
        print("\n" * COUNT, file=gate, flush=True)
        status, text = finish(process, tmp_path)
    assert status == 0 and sorted(re.findall(r"started on (\S+)", text)) == NAMES, text[-3000:]


def test_every_source_of_hosts(monkeypatch):
    expected = dict.fromkeys(NAMES, SLOTS)
    assert hosts.from_discovery("\n".join(NAMES), SLOTS, "the script") == expected
    assert plan.place(None, ",".join(f"{name}:{SLOTS}" for name in NAMES), None) == expected
    monkeypatch.setenv("LSB_MCPU_HOSTS", " ".join(f"{name} {SLOTS}" for name in NAMES))
    assert plan.place(None, None, None) == expected
    ranks = [name for name in NAMES for _ in range(SLOTS)]
    assert pmi.process_mapping(ranks) == f"(vector,(0,{COUNT},{SLOTS}))"
