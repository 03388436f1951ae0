"""Host lists and hostfiles, and reaching the hosts."""

import re
import socket

import pytest
from harness.hosts import SUBNET
from harness.launch import Hvdrun

from hvd_tf._launcher import hosts
from test_launcher.common import PLACE, PYTHON, hvdrun, lines_of

pytestmark = pytest.mark.legs("tf1.15", "latest", "openmpi5")


@pytest.mark.parametrize("layout", ["2+1"])
def test_two_hosts_from_a_hostfile(layout, tmp_path):
    (tmp_path / "hosts").write_bytes(b"# ours\r\n\r\nALPHA slots=2  # first\r\nbeta:4\r\n")
    flags = ["-np", 3, "--hostfile", tmp_path / "hosts", "-p", 2222, "-i", "my key"]
    with Hvdrun(layout, [*flags, *PYTHON, PLACE]) as job:
        assert job.wait(60) == 0, job.output
        assert "-p\n2222\n-i\nmy key\n" in job.ssh_log.read_text()
        for rank, host in enumerate(["alpha", "alpha", "beta"]):
            assert lines_of(rank, job.output) == [f"{rank} {host} [1, 1, 1]"]


@pytest.mark.legs("tf1.15", "latest")
@pytest.mark.parametrize("layout", ["1+1"])
def test_localhost_beside_another_host(layout):
    status, text = hvdrun("-np", 2, "-H", "localhost,beta", *PYTHON, PLACE, layout=layout)
    assert status == 0 and lines_of(1, text) == ["1 beta [1, 1]"], text


@pytest.mark.parametrize("layout", ["1+1"])
def test_a_host_that_cannot_be_reached(layout):
    status, text = hvdrun("-np", 2, "-H", "alpha,nowhere", "true", layout=layout)
    assert status == 1 and re.search("ssh cannot reach.*\n  nowhere: ", text), text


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


@pytest.mark.parametrize("layout", ["1+1"])
@pytest.mark.parametrize(
    "written, destination", [("Me@BETA", "Me@beta"), ("[2001:DB8::2]", "2001:db8::2")]
)
def test_users_addresses_and_this_machines_many_names(layout, written, destination):
    listed = f"localhost:1,me@alpha:1,[::1]:1,{SUBNET}.1,{written}:1"
    flags = ["-np", 5, "-H", listed]
    with Hvdrun(layout, [*flags, "uname", "-n"], aliases={destination: "beta"}) as job:
        assert job.wait(60) == 0, job.output
        assert [lines_of(rank, job.output) for rank in range(5)] == [["alpha"]] * 4 + [["beta"]]
        assert job.ssh_log.read_text().count(f"\n{destination}\n") == 2  # the check, the launch


def test_this_machine_under_two_names():
    listed = f"localhost:1,{socket.gethostname()}:1"
    status, text = hvdrun("-np", 2, "-H", listed, *PYTHON, PLACE)
    assert status == 0 and lines_of(1, text) == [f"1 {socket.gethostname()} [1, 1]"], text


@pytest.mark.parametrize(
    "text, message",
    [
        ("2001:db8::2:4", "IPv6 address in brackets"),
        ("[node1]:2", r"\[node1\] is not an IPv6 address"),
        ("a:1 b:1", "several hosts. Put commas"),
        ("-o@a:1", "expected host"),
        ("me@a,you@a", "both me@a and you@a"),
    ],
)
def test_bad_host_lists(text, message):
    with pytest.raises(ValueError, match=message):
        hosts.from_list(text)
