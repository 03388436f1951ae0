"""Scripts and trainers that name the back end, and import nothing of ours."""

import sys

from harness import launch

from test_torch.test_distributed import test_rendezvous

PROGRAM = launch.TESTS / "programs" / "torch_trainers.py"
ENVIRONMENT = dict(GLOO_SOCKET_IFNAME="lo", HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
# Lightning opens PyTorch's store at the host's name, and that listens on every interface.
SET_UP = 'ip link set lo up && hostname localhost && exec "$@"'
ONLY_LOOPBACK = ["unshare", "-rnu", "sh", "-c", SET_UP, "sh"]


def run(*arguments):
    return launch.run(2, [PROGRAM, *arguments], 300, env=ENVIRONMENT, under=ONLY_LOOPBACK)


def hvdrun(*arguments):
    command = ["-np", 2, sys.executable, PROGRAM, *arguments]
    with launch.Hvdrun(2, command, ENVIRONMENT) as job:
        assert job.wait(300) == 0, job.output
        return job.output


def test_the_name_is_enough_and_loads_nothing_until_it_is_used():
    output = launch.run(2, [PROGRAM, "names_it"])
    assert "sum 2 at 0 0 2 2" in output and "sum 2 at 1 1 2 2" in output


def test_an_mpi_that_started_alone_is_named():
    output = test_rendezvous.run(1, [PROGRAM, "starts_mpi_alone"])
    assert "world_size=2, but an import of mpi4py.MPI has started MPI" in output


def test_hugging_face_trains_as_one_job(tmp_path):
    assert hvdrun("hugging_face", tmp_path).count("matches Gloo") == 2


def test_hugging_face_is_stopped_if_it_was_set_up_alone():
    assert run("accelerate_comes_first").count("each of the 2 ranks would train alone") == 2


def test_accelerate_after_init_is_stopped_until_the_script_has_named_the_back_end():
    output = hvdrun("accelerate_after_init")
    assert output.count("does not know of hvd.init()") == output.count("2 on hvd_tf") == 2


def test_lightning_under_mpirun(tmp_path):
    assert run("lightning", tmp_path).count("matches Gloo") == 2


def test_lightning_starts_the_ranks(tmp_path):
    output = test_rendezvous.run(1, [PROGRAM, "lightning", tmp_path])
    assert output.count("matches Gloo") == 2
