"""The timeline of real jobs, and the report on it."""

import collections
import html.parser
import json
import re
import subprocess
import sys

import pytest
from harness.launch import TESTS, Launch, run
from harness.ranks import on

import hvd_tf as hvd
from hvd_tf._report import analysis, trace
from hvd_tf._report.text import render

pytestmark = pytest.mark.legs("tf1.15", "latest")

PROGRAM = TESTS / "programs" / "timeline.py"
ODD_NAME = '</title><script>alert("é\\\n\x1b[31m")</script>'
# Each rank's clock is set to another time, as on machines of their own.
OWN_CLOCKS = [
    "sh",
    "-c",
    'exec unshare --time --monotonic 7$PMI_RANK$OMPI_COMM_WORLD_RANK "$@"',
    "",
]


def report(*arguments):
    command = [sys.executable, "-m", "hvd_tf", "report", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


def counts(path):
    args = [event.get("args", {}) for event in json.loads(path.read_text())]
    return collections.Counter((each["tensor"], each["rank"]) for each in args if "tensor" in each)


@pytest.mark.parametrize("layout", [2, "1+2"])
def test_a_slow_rank_is_named(layout, tmp_path):
    path = tmp_path / "trace.json"
    python = [*OWN_CLOCKS * (layout != 2), sys.executable]
    run(layout, [PROGRAM, "trains", 1], env={"HOROVOD_TIMELINE": str(path)}, python=python)
    calls = {"big": 40, ODD_NAME: 40, "<unnamed calls>": 80, "loss": 40}
    ranks = range(2 if layout == 2 else 3)
    assert counts(path) == {(name, rank): calls[name] for name in calls for rank in ranks}

    # On one clock, no rank finishes a collective before another has asked for it. Clocks agree to
    # half a round trip, which on busy cores is a time slice.
    events = trace.read(path)
    assert len({event.host for event in events} - {""}) == len(str(layout).split("+"))
    asked = {event.number: event.called for event in sorted(events, key=lambda e: e.called)}
    assert all(event.finished > asked[event.number] - 0.01 for event in events)
    rows = collections.defaultdict(list)
    for event in json.loads(path.read_text()):
        if event["ph"] == "X":
            rows[event["pid"], event["tid"]] += [event["ts"], event["ts"] + event["dur"]]
    assert all(b > a - 0.01 for row in rows.values() for a, b in zip(row, row[1:]))

    output = report(path, "--html").stdout
    (late,) = re.findall(r"wait for rank 1: it was late by about ([\d.]+) ms", output)
    assert 45 < float(late) < 90, output
    assert re.search(r"longest wait was 1\.\d s, for rank 0", output)
    assert re.search(r"Costliest tensors\n.* 40 +3.815 MiB  'big'", output) and "\x1b" not in output

    tags, texts, page = [], [], html.parser.HTMLParser()
    page.handle_starttag = lambda tag, attributes: tags.extend([tag, *dict(attributes)])
    page.handle_data = texts.append
    page.feed((tmp_path / "trace.json.html").read_text())
    assert "svg" in tags and not {"script", "src", "href"} & set(tags)
    assert ODD_NAME in map(str.strip, texts)


def test_the_shares_and_costs_of_a_known_job():
    def event(tensor, rank, number, size, *times):
        return trace.Event(tensor, rank, 0, number, size, *times)

    found = analysis.analyse(
        [event("a", 0, 0, 299, 0, 4, 6), event("a", 1, 0, 299, 4, 4, 6)]
        + [event("b", 0, 1, 99, 1, 4, 6), event("b", 1, 1, 99, 4, 4, 6)]
        + [event("a", 0, 2, 299, 9, 9, 10), event("a", 1, 2, 299, 6, 9, 10)]
    )
    assert found.shares == {0: (0.4, 0.3), 1: (0.3, 0.3)} and found.straggler is None
    assert found.tensors == [(2.5, "a", 2, 299), (0.5, "b", 1, 99)]


def test_a_crash_leaves_a_whole_file(tmp_path):
    path = tmp_path / "trace.json"
    with Launch(2, [PROGRAM, "crashes"], {"HOROVOD_TIMELINE": str(path)}) as job:
        assert job.wait() != 0
    assert counts(path)["loss", 0] == counts(path)["loss", 1] == 10

    whole = path.read_text()
    path.write_text(whole[:-30])
    assert "collectives on 2 ranks" in report(path).stdout
    for text, words in [(whole.replace('"args"', "?", 1), "line 2 is damaged"), ("[]", "holds no")]:
        path.write_text(text)
        result = report(path)
        assert result.returncode == 1 and words in result.stderr and "Trace" not in result.stderr


@pytest.mark.parametrize("layout", [3, "1+1"])
def test_starting_and_stopping(layout, tmp_path):
    run(layout, [PROGRAM, "switches", tmp_path], env={"HOROVOD_TIMELINE": "DYNAMIC"})
    for name in ("everyone", "root"):
        recorded = {key for key in counts(tmp_path / name) if key[0] != "edge"}
        assert recorded == {(name, rank) for rank in range(3 if layout == 3 else 2)}
        assert '"CYCLE_START"' in (tmp_path / name).read_text()


def test_a_file_that_cannot_be_written(tmp_path):
    program = "import hvd_tf\ntry: hvd_tf.init()\nexcept ValueError as error: print(error)"
    output = run(2, ["-c", program], env={"HOROVOD_TIMELINE": f"{tmp_path}/no/trace"})
    assert output.count(f"cannot write to HOROVOD_TIMELINE='{tmp_path}/no/trace'") == 2
    output = run(2, [PROGRAM, "trains", 2], env={"HOROVOD_TIMELINE": "/dev/full"})
    assert output.count("the timeline ends here, and the job goes on: No space left") == 1


@on(1)
def test_starting_needs_the_variable():
    hvd.stop_timeline()
    with pytest.raises(ValueError, match="HOROVOD_TIMELINE=DYNAMIC"):
        hvd.start_timeline("unused")


@pytest.mark.parametrize(
    "hosts, moving, is_suggested", [("ab", 0.8, True), ("ab", 0.2, False), ("aa", 0.8, False)]
)
def test_fewer_bytes_are_suggested_to_a_job_that_waits_for_its_link(hosts, moving, is_suggested):
    events = [
        trace.Event("gradient", rank, 0, step, 10**6, step, step, step + moving, host)
        for step in range(20)
        for rank, host in enumerate(hosts)
    ]
    assert ("sync_every" in render(analysis.analyse(events))) == is_suggested
