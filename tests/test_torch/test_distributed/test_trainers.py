"""Scripts and trainers that name the back end, and import nothing of ours."""

import sys

import pytest
from harness import launch

from test_torch.test_distributed import test_rendezvous

PROGRAM = launch.TESTS / "programs" / "torch_trainers.py"
ENVIRONMENT = dict(GLOO_SOCKET_IFNAME="lo", HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
# Lightning opens PyTorch's store at the host's name, and that listens on every interface.
SET_UP = 'ip link set lo up && hostname localhost && exec "$@"'
ONLY_LOOPBACK = ["unshare", "-rnu", "sh", "-c", SET_UP, "sh"]


def run(*arguments):
    return launch.run(2, [PROGRAM, *arguments], 300, env=ENVIRONMENT, under=ONLY_LOOPBACK)


def hvdrun(*arguments, **variables):
    words = ["-np", 2, sys.executable, PROGRAM, *arguments]
    command = [*ONLY_LOOPBACK, sys.executable, "-m", "hvd_tf._launcher.command"]
    with launch.Hvdrun(2, words, {**ENVIRONMENT, **variables}, command) as job:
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


@pytest.mark.parametrize("start", [hvdrun, run])
def test_accelerate_after_init_is_stopped_until_the_script_has_named_the_back_end(start):
    output = start("accelerate_after_init")
    assert output.count("does not know of hvd.init()") == output.count("2 on hvd_tf") == 2


def test_accelerate_under_mpirun_is_left_alone_until_hvd_tf_is_imported():
    assert run("accelerate_and_then_hvd_tf").count("2 on hvd_tf") == 2


def test_accelerate_under_mpirun_after_an_import_of_the_package_alone():
    script = "import hvd_tf, accelerate; print(f'{accelerate.PartialState().num_processes} ranks')"
    assert launch.run(2, ["-c", script], env=ENVIRONMENT).count("2 ranks") == 2


def test_accelerate_forms_its_own_group_if_it_has_the_variables():
    output = run("accelerate_with_its_variables")
    assert output.count("sees only this process") == output.count("2 on gloo") == 2


def test_accelerate_stays_alone_on_purpose():
    assert (
        hvdrun("accelerate_alone_on_purpose", TORCH_DEVICE_BACKEND_AUTOLOAD="0").count("1 of 2")
        == 2
    )


def test_no_default_trains_alone_and_a_subprocess_is_no_rank():
    output = hvdrun("defaults")
    assert output.count("2 ranks are right") == 2 and output.count("subprocess of a rank") == 1


def test_lightning_under_mpirun_is_left_alone_until_hvd_tf_is_imported():
    assert run("lightning_and_then_hvd_tf").count("each of the 2 ranks would train alone") == 2


def test_a_subprocess_under_torchrun_is_refused():
    arguments = [*test_rendezvous.TORCHRUN, PROGRAM, "has_a_subprocess"]
    assert test_rendezvous.run(1, arguments).count("subprocess of a rank") == 2


def test_lightning_under_mpirun(tmp_path):
    assert run("lightning", tmp_path).count("matches Gloo") == 2


def test_lightning_starts_the_ranks(tmp_path):
    output = test_rendezvous.run(1, [PROGRAM, "lightning", tmp_path])
    assert output.count("matches Gloo") == 2
