"""RDMA devices, in a made-up /sys/class, and which libfabric a later library gets."""

import ipaddress
import os
import subprocess
from pathlib import Path

import pytest
from harness.launch import mpirun, run

from hvd_tf._core.bootstrap import compat, interfaces, network

pytestmark = pytest.mark.legs("latest")


@pytest.fixture
def host(tmp_path, monkeypatch):
    """ib0 is on mlx5_0, and a VLAN on the second port of mlx5_1. mlx5_2 has no cable."""
    files = {
        "infiniband/mlx5_0/ports/1/state": "4: ACTIVE",
        "infiniband/mlx5_1/ports/1/state": "4: ACTIVE",
        "infiniband/mlx5_1/ports/2/state": "4: ACTIVE",
        "infiniband/mlx5_2/ports/1/state": "1: DOWN",
        "infiniband_verbs/uverbs7/ibdev": "mlx5_1",
        "net/ib0/device/infiniband/mlx5_0/node_type": "1: CA",
        "net/ens1/device/infiniband/mlx5_1/node_type": "1: CA",
        "net/ens1/dev_port": "1",
        "net/vlan5/lower_ens1/dev_port": "1",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(network, "_CLASSES", tmp_path)
    monkeypatch.setattr(os, "environ", {})
    return tmp_path


@pytest.mark.parametrize(
    "names, devices",
    [
        (["ib0"], "mlx5_0:1,ib0"),
        (["vlan5", "eth0"], "mlx5_1:2,vlan5,eth0"),
        (["eth0"], "mlx5_0:1,mlx5_1:1,mlx5_1:2,eth0"),
    ],
)
def test_naming_an_interface_keeps_its_rdma_port(host, names, devices):
    os.environ.update(interfaces.variables(names))
    interfaces.choose_for_ucx()
    assert os.environ["UCX_NET_DEVICES"] == devices


def test_leaving_out_a_bridge_keeps_every_rdma_port_and_the_users_list(host, monkeypatch):
    monkeypatch.setattr(network, "interfaces", lambda: (["ib0"], ["docker0"]))
    interfaces.choose_for_ucx()
    assert os.environ["UCX_NET_DEVICES"] == "mlx5_0:1,mlx5_1:1,mlx5_1:2,ib0,lo"
    os.environ["UCX_NET_DEVICES"] = "ib0"
    interfaces.choose_for_ucx()
    assert os.environ["UCX_NET_DEVICES"] == "ib0"


def test_a_link_local_address_on_a_card_may_lead_to_another_host(host, monkeypatch):
    for name, bus in ("cable0", "pci"), ("idrac", "usb"):
        (host / "net" / name / "device").mkdir(parents=True)
        (host / "net" / name / "device" / "subsystem").symlink_to(host / "bus" / bus)
    addresses = dict.fromkeys(["cable0", "idrac", "veth9"], ipaddress.IPv4Address("169.254.3.1"))
    monkeypatch.setattr(network, "_addresses", lambda: addresses)
    assert network.interfaces() == (["cable0"], ["idrac", "veth9"])


@pytest.mark.parametrize("level, is_dropped", [(1, True), (2, False)])
def test_a_ucx_without_threads_is_noticed(level, is_dropped, tmp_path):
    source = "int ucp_lib_query(struct { long mask; int level; } *it) "
    source += f"{{ if (it->mask & 1) it->level = {level}; return 0; }}"
    (tmp_path / "openmpi").mkdir()
    compiler = ["gcc", "-shared", "-o", tmp_path / "openmpi" / "mca_pml_ucx.so", "-w", "-xc", "-"]
    subprocess.run(compiler, input=source, text=True, check=True)
    library = compat.Library(str(tmp_path / "libmpi.so"), "Open MPI v4.1")
    assert compat.drops_ucx(library) == is_dropped


def test_a_device_is_in_use_while_it_is_open(host):
    assert network.unused_rdma_devices() == ["mlx5_0", "mlx5_1"]
    with open(host / "uverbs7", "w"):
        assert network.unused_rdma_devices() == ["mlx5_0"]


@pytest.mark.parametrize("layout", ["1+1"])
def test_bench_names_an_unused_device(host, layout, monkeypatch):
    monkeypatch.undo()
    program = "import pathlib, hvd_tf._bench as b, hvd_tf._core.bootstrap.network as n\n"
    program += f"n._CLASSES = pathlib.Path({str(host)!r}); b.show([], 4, 4)"
    notice = "RDMA: MPI does not use mlx5_0, mlx5_1 on alpha, and on 1 more"
    assert notice in run(layout, ["-c", program])


def test_a_later_library_gets_the_systems_libfabric(tmp_path):
    system = next(Path("/usr/lib").glob("*/libfabric.so.1"), None)  # Debian's Open MPI brings it
    if system is None or mpirun()[1]:
        pytest.skip("this needs the mpich wheel, and a libfabric of the system's")
    source = "unsigned fi_version(void); unsigned seen(void) { return fi_version(); }"
    plugin = tmp_path / "plugin.so"
    compiler = ["gcc", "-shared", "-fPIC", "-o", plugin, "-xc", "-", "-xnone", system]
    subprocess.run(compiler, input=source, text=True, check=True)
    program = f"import ctypes; print('sees', ctypes.CDLL({str(plugin)!r}).seen())"
    assert run(1, ["-c", f"import hvd_tf; hvd_tf.init(); {program}"]) == run(1, ["-c", program])
