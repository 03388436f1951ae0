"""What real hosts have: Docker's bridge, other remote shells, and Kubeflow's set-up."""

import json
import re
import subprocess

import pytest
import yaml
from harness.hosts import ip
from harness.launch import ROOT, Hvdrun, mpirun

from hvd_tf._core.bootstrap.compat import Library
from hvd_tf._launcher import compat, plan
from hvd_tf._launcher.agent import Agent
from test_launcher.common import PLACE, PYTHON, hvdrun, lines_of

pytestmark = pytest.mark.legs("tf1.15", "latest", "openmpi5")

SUMS = "import numpy, hvd_tf as h; from harness.arrays import allreduce; h.init()\n"
SUMS += "print(allreduce(numpy.ones(1 << 20)).sum() / (1 << 20))"


class WithDocker(Hvdrun):
    """Each host has a bridge at 172.17.0.1 with a container on it, and nobody names interfaces."""

    def _command(self, folder):
        command = super()._command(folder)
        for name in [name for name in self._env if name.endswith("_if_include")]:
            del self._env[name]
        for name in self.hosts.names:
            on_host = ["-n", f"{self.hosts.prefix}-{name}"]
            ip(*on_host, "link", "add", "docker0", "up", "type", "bridge")
            ip(*on_host, "address", "add", "172.17.0.1/16", "dev", "docker0")
            ip(*on_host, "link", "add", "veth1", "up", "master", "docker0", "type", "veth")
            ip(*on_host, "link", "set", "veth0", "up")
        return command


@pytest.mark.parametrize("layout", ["1+1"])
@pytest.mark.parametrize("flags", [[], ["--min-np", 2]], ids=["fixed", "elastic"])
def test_hosts_with_dockers_bridge(layout, flags):
    with WithDocker(layout, ["-np", 2, "-H", "alpha,beta", *flags, *PYTHON, SUMS]) as job:
        assert job.wait(60) == 0, job.output
        assert lines_of(0, job.output) == lines_of(1, job.output) == ["2.0"], job.output


@pytest.mark.legs("tf1.15")
@pytest.mark.parametrize("layout", ["1+1"])
def test_ucx_says_why_it_cannot_connect(layout):
    flags = ["-np", 2, "-H", "alpha,beta", "--min-np", 2, "--reset-limit", 0]
    with WithDocker(layout, [*flags, *PYTHON, SUMS], {"UCX_NET_DEVICES": "docker0"}) as job:
        assert job.wait(60) != 0
        assert re.search("UCX +ERROR", job.output), job.output


class OnKubeflow(Hvdrun):
    """The first host is the launcher's pod. It has what the MPI operator gives that pod."""

    WORKERS = {f"train-worker-{n}.train.default.svc": x for n, x in enumerate(["beta", "gamma"])}

    def __init__(self, layout, manifest, mount):
        spec = manifest["spec"]
        (container,) = spec["mpiReplicaSpecs"]["Launcher"]["template"]["spec"]["containers"]
        words = [word.replace("/etc/mpi", str(mount)) for word in container["command"]]
        assert words[0] == "hvdrun" and words[-2:] == ["python", "train.py"]
        slots = spec["slotsPerWorker"]
        count = f" slots={slots}" if mpirun()[1] else f":{slots}"
        (mount / "hostfile").write_text("".join(f"{name}{count}\n" for name in self.WORKERS))
        script = mount / "discover_hosts.sh"
        script.write_text("#!/bin/sh\n" + "".join(f"echo {name}\n" for name in self.WORKERS))
        script.chmod(0o555)
        env = dict(K_MPI_JOB_ROLE="launcher", NVIDIA_VISIBLE_DEVICES="")
        hostfile, arguments = str(mount / "hostfile"), "-o ConnectionAttempts=10"
        if mpirun()[1]:
            env.update(OMPI_MCA_orte_default_hostfile=hostfile, OMPI_MCA_plm_rsh_args=arguments)
            env.update(OMPI_MCA_orte_keep_fqdn_hostnames="true")
            env.update(OMPI_MCA_orte_set_default_slots=str(slots))
        else:
            env.update(HYDRA_HOST_FILE=hostfile, HYDRA_LAUNCH_EXTRA_ARGS=arguments)
        super().__init__(layout, [*words[1:-2], *PYTHON, PLACE], env, aliases=self.WORKERS)


@pytest.mark.parametrize("layout", ["1+1+1"])
@pytest.mark.parametrize("index", [0, 1], ids=["fixed", "elastic"])
def test_the_manuals_mpijob(layout, index, tmp_path):
    page = (ROOT / "docs" / "kubernetes.md").read_text()
    manifest = yaml.safe_load(re.findall(r"```yaml\n(.*?)```", page, re.S)[index])
    with OnKubeflow(layout, manifest, tmp_path) as job:
        assert job.wait(90) == 0, job.output
        assert "ConnectionAttempts=10" in job.ssh_log.read_text()
        assert sorted(re.findall(r"<stdout>:(\d \w+) \[1, 1, 1, 1\]", job.output)) == [
            "0 beta",
            "1 beta",
            "2 gamma",
            "3 gamma",
        ], job.output


@pytest.mark.parametrize("layout", ["1+1"])
def test_another_remote_shell(layout, tmp_path):
    """Like the kubexec.sh of Kubeflow's first operator, it takes no options."""
    shell = tmp_path / "exec.sh"
    shell.write_text(
        '#!/bin/sh\n[ "$1" = pod ] || exit 9\nshift\nexec "$TMPDIR/bin/ssh" beta "$@"\n'
    )
    shell.chmod(0o755)
    env = {"OMPI_MCA_plm_rsh_agent": f"no-such-shell : {shell}"}
    status, text = hvdrun("-np", 2, "-H", "alpha,pod", *PYTHON, PLACE, layout=layout, env=env)
    assert status == 0 and lines_of(1, text) == ["1 beta [1, 1]"], text


@pytest.mark.legs("latest")
def test_a_hostfile_of_mpirun_moves_a_job_of_given_size_only_in_a_pod(tmp_path, monkeypatch):
    (tmp_path / "hosts").write_text("a:2\nb:2\n")
    monkeypatch.setenv("HYDRA_HOST_FILE", str(tmp_path / "hosts"))
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    assert plan.place(3, None, None) == {"localhost": 3}
    assert plan.place(None, None, None) == {"a": 2, "b": 2}
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "api.example")
    assert plan.place(3, None, None) == {"a": 2, "b": 1}


@pytest.mark.legs("latest")
@pytest.mark.parametrize("host, tool", [("inside", "srun"), ("outside", "ssh")])
def test_slurms_variables_for_mpirun_do_not_reach_ssh(host, tool, tmp_path, monkeypatch):
    """Slurm sets the first four in every job. Images often set the last."""
    for name in "ssh", "srun":
        (tmp_path / name).write_text(f'#!/bin/sh\necho {name} "$@"\n')
        (tmp_path / name).chmod(0o755)
    for name, value in dict(
        HYDRA_BOOTSTRAP="slurm",
        HYDRA_LAUNCHER_EXTRA_ARGS="--external-launcher",
        I_MPI_HYDRA_BOOTSTRAP="slurm",
        I_MPI_HYDRA_BOOTSTRAP_EXEC_EXTRA_ARGS="--external-launcher",
        SLURM_JOB_NODELIST="inside",
        SLURM_TASKS_PER_NODE="1",
        PATH=str(tmp_path),
        OMPI_MCA_plm_rsh_agent="ssh",
    ).items():
        monkeypatch.setenv(name, value)
    agent = Agent(plan.Plan({host: 1}), tmp_path)
    words = subprocess.check_output([agent.path, host, "true"], text=True).split()
    assert words[0] == tool and "--external-launcher" not in words


@pytest.mark.legs("latest")
def test_an_unknown_mpirun_gets_no_flags_of_ours(tmp_path, monkeypatch):
    library = Library(str(tmp_path / "libmpi.so"), "MPI VERSION : CRAY MPICH version 8.1")
    programs = {"python": json.dumps(library), "mpirun": "mpiexec version 1.2.12"}
    for name, says in programs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\necho '{says}'\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setattr(Library, "programs", lambda *_: [str(tmp_path / "mpirun")])
    with pytest.raises(RuntimeError, match="CRAY MPICH.* start the job with that"):
        compat.find(str(tmp_path / "python"))
