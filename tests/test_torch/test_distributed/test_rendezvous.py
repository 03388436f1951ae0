"""Jobs that form through PyTorch's store. Each runs in network namespaces of its own."""

import re

import pytest
from harness import launch
from harness.launch import TESTS, Launch

PROGRAM = TESTS / "programs" / "torch_starts.py"
TORCHRUN = ["-m", "torch.distributed.run", "--master-addr=127.0.0.1", "--nproc-per-node=2"]
# PyTorch's store listens on every interface.
ONLY_LOOPBACK = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


class WithoutMpirun(Launch):
    def _command(self, folder):
        interface = "eth0" if self.hosts else "lo"
        self._env.update(UCX_TLS="sm,self", GLOO_SOCKET_IFNAME=interface)
        if not self.hosts:
            return [*ONLY_LOOPBACK, *self._program]
        self._env.update(UCX_TLS="tcp,self", UCX_NET_DEVICES=interface)
        python, *arguments = self._program
        return [python, str(PROGRAM), "on_two_hosts", str(self.hosts.agent), *arguments]


def run(layout, arguments, env=None):
    with WithoutMpirun(layout, arguments, env) as job:
        assert job.wait(300) == 0, job.output
        return job.output


def test_torchrun_restarts_a_job_whose_rank_was_killed(tmp_path):
    outer = {"PMI_SIZE": "1", "PMI_RANK": "0", "PMI_FD": "99"}  # as under srun or mpirun
    arguments = [*TORCHRUN, "--max-restarts=1", PROGRAM, "restarts", tmp_path / "killed"]
    assert run(1, arguments, outer).count("weight -1.5 with 2 of 2 here") == 2
    assert (tmp_path / "killed").exists()


@pytest.mark.parametrize("layout", ["2+1"])
def test_init_under_torchrun_on_two_hosts(layout):
    output = run(layout, [PROGRAM, "horovod"])
    assert output.count("weight -2.0 with 2 of 3 here") == 4, output
    assert output.count("weight -2.0 with 1 of 3 here") == 2, output


def test_spawned_and_forked_ranks_with_a_store_an_address_or_variables(tmp_path):
    output = run(1, [PROGRAM, "spawns", tmp_path / "store"])
    assert output.count("weight -1.5 with 2 of 2 here") == 6 and output.count("saved") == 3, output


def test_an_mpirun_inside_torchrun_forms_the_job():
    stale = dict(MASTER_ADDR="127.0.0.1", MASTER_PORT="1", RANK="0", WORLD_SIZE="8")
    stale.update(TORCHELASTIC_RUN_ID="none", GROUP_WORLD_SIZE="1")
    program = ["-c", "import hvd_tf as h; h.init(); print(f'size {h.size()}')"]
    assert launch.run(2, program, env=stale).count("size 2") == 2


def test_no_rank_waits_for_one_that_is_gone(tmp_path):
    output = run(1, [PROGRAM, "has_no_supervisor", tmp_path])
    for words in [
        "killed 0: failed [0, 1, 2]",
        "ending rank 2, because rank 0 has died",
        "killed 2: failed [0, 1, 2]",
        "ending rank 1, because rank 2 has died",
        "raises 1: failed [0, 1, 2]",
        "KeyError: 'the cause'",
        "returns 0: failed [",
        "Horovod has been shut down: rank 0",
        "absent 2: failed [0, 1]",
    ]:
        assert words in output, output
    assert re.search(r"Not all 3 ranks joined the job in 2 s. Missing: \[(1, )?2\]", output), output
