"""The GPU transports, against doubles of CUDA and NCCL. This tests ordering, not hardware."""

import sys
from pathlib import Path

import gpu_frameworks
import pytest
from harness.build import EngineCopy, with_doubles
from harness.launch import TESTS, Launch, run

from hvd_tf._core import gpu

pytestmark = pytest.mark.legs("latest")

SCENARIOS = TESTS / "programs" / "gpu_doubles.py"
VALUES = TESTS / "programs" / "gpu_values.py"
FEW_DTYPES = ["--small", "--random", 60, "--dtypes", "int16", "bfloat16", "complex64"]


def python_with(*variables):
    """Runs Python with a rank's own variables, given as shell assignments for each rank."""
    cases = "".join(f"{rank}) export {words} ;; " for rank, words in enumerate(variables) if words)
    script = f'case $PMI_RANK$OMPI_COMM_WORLD_RANK in {cases}esac; exec "$@"'
    return ["sh", "-c", script, "sh", sys.executable]


@pytest.mark.parametrize(
    "layout, env, options, notice",
    [
        (3, {}, [], None),
        ("1+1", {"DOUBLE_NCCL_VERSION": "2408"}, FEW_DTYPES, None),
        ("2+1", {"HVD_TF_NCCL": "None"}, ["--small"], "rank 0 has no NCCL (HVD_TF_NCCL is none)"),
        (2, {"DOUBLE_NCCL_VERSION": "2307"}, FEW_DTYPES, "rank 0 has no NCCL (NCCL 2307 is older"),
    ],
    ids=["NCCL", "NCCL 2.4", "staged", "NCCL too old"],
)
def test_every_collective_and_dtype(layout, env, options, notice):
    output = run(layout, [VALUES, *options], 300, env=with_doubles(**env))
    assert "every value is right" in output
    assert output.count("hvd_tf: GPU tensors are") == bool(notice), output
    assert not notice or f"staged through host memory, which is slower, because {notice}" in output


def test_ranks_with_different_versions_of_nccl_stage():
    python = python_with("", "DOUBLE_NCCL_VERSION=22705")
    output = run(2, [SCENARIOS, "late_input", "late_message"], env=with_doubles(), python=python)
    assert output.count("right\n") == 4
    assert output.count("because rank 0 has NCCL 22703 but rank 1 has NCCL 22705.") == 2
    assert "GPU messages from rank 0 to rank 1 are staged" in output


def test_bfloat16_when_one_rank_has_an_nccl_built_with_cuda_10(tmp_path):
    env, older = with_doubles(DOUBLE_NCCL_VERSION="21403"), tmp_path / "nccl.so"
    older.write_bytes(Path(env["HVD_TF_NCCL"]).read_bytes().replace(b"+cuda12.4", b"+cuda10.2"))
    output = run(2, [VALUES, *FEW_DTYPES], env=env, python=python_with("", f"HVD_TF_NCCL={older}"))
    assert "every value is right" in output and "staged" not in output


@pytest.fixture(scope="module")
def printed():
    scenarios = [
        "captures",
        "starts_no_threads",
        "stays_on_the_device",
        "withdraws_messages",
        "overlaps",
        "ends_at_the_launch",
        "gathers_more_behind_a_backlog",
    ]
    return run(2, [SCENARIOS, *scenarios], env=with_doubles()).splitlines()


def test_nccl_starts_no_thread_for_a_group(printed):
    assert printed.count("threads 0") == 2


def test_a_graph_capture_survives_and_cannot_hold_a_collective(printed):
    assert printed.count("captured beside [2.]") == 2
    assert sum("'inside': it cannot be captured in a CUDA graph" in line for line in printed) == 2


def test_what_stays_on_the_device(printed):
    """The numbers are kernel launches, NCCL calls, and MiB copied to the host."""
    for name in ["allgather", "reducescatter", "bfloat16", "message"]:
        assert printed.count(f"{name} 0 1 0") == 2, printed
    assert printed.count("adasum 2 5 0") == 2, printed
    assert {"process set 0 1 0", "beside a joined rank 2 1 0"} <= {*printed}


def test_a_message_is_withdrawn_or_delivered(printed):
    assert printed.count("withdrawn") == 2


@pytest.mark.parametrize("layout, nccl", [(3, {}), ("1+2", {"HVD_TF_NCCL": "none"})])
def test_a_rank_leaves_while_messages_are_under_way(layout, nccl):
    output = run(layout, [SCENARIOS, "leaves_during_messages"], env=with_doubles(**nccl))
    assert output.count("went on") == 3 and "aborted" not in output


@pytest.mark.parametrize("layout", [2, "1+1"])
def test_small_tensors_gather_while_the_stream_is_busy(layout):
    assert run(layout, [SCENARIOS, "gathers"], env=with_doubles()).count("gathered") == 2


def test_an_alltoall_in_which_a_rank_has_no_part():
    env = with_doubles(DOUBLE_NCCL_VERSION="22403", NCCL_COMM_BLOCKING="0")
    output = run(2, [SCENARIOS, "sends_nothing"], env=env)
    assert "received []" in output and "received [1.0]" in output


@pytest.mark.parametrize("nccl", [{}, {"HVD_TF_NCCL": "none"}], ids=["NCCL", "staged"])
def test_work_is_ordered_against_the_frameworks_stream(nccl):
    scenarios = ["late_input", "late_peer", "late_output", "late_message"]
    assert run(2, [SCENARIOS, *scenarios], env=with_doubles(**nccl)).count("right\n") == 8


@pytest.fixture(scope="module")
def engine_copy(tmp_path_factory):
    return EngineCopy(tmp_path_factory.mktemp("engine"), ["-O0"])


@pytest.mark.parametrize(
    "scenario, file, removed",
    [
        ("late_input", "gpu_executor.cc", "device_->follow(request->ready);"),
        ("late_output", "gpu_executor.cc", "device_->follow(device_->mark(request.stream))"),
        ("late_peer", "gpu/completion_thread.cc", "device_.await(batch.finished, check_);"),
        ("late_message", "point_to_point/gpu_messages.cc", "device_->follow(request.ready);"),
    ],
    ids=["no wait for the input", "no wait for the output", "an early free", "a message's input"],
)
def test_the_doubles_catch_a_broken_engine(engine_copy, scenario, file, removed):
    source = engine_copy.sources / file
    whole = source.read_text()
    assert whole.count(removed) == 1
    source.write_text(whole.replace(removed, ""))
    try:
        engine_copy.build([source])
        env = with_doubles(PYTHONPATH=engine_copy.python_path)
        with Launch(2, [SCENARIOS, scenario], env) as job:
            job.wait_for("wrong\n")
    finally:
        source.write_text(whole)
        engine_copy.build([source])


def test_the_cuda_build_of_tensorflow_with_two_gpus():
    assert sum("14 dtypes are right" in line for line in gpu_frameworks.check("latest")) == 2


def test_launches_calls_and_memory():
    """Each list is kernel launches, NCCL calls, copies and new device memory."""
    output = run(2, [SCENARIOS, "counts"], env=with_doubles())
    for line in ["first 32 MiB", "small [2, 1, 0, 0]", "large [0, 3, 0, 0]", "broadcast [1, 0, 0]"]:
        assert output.count(line) == 2, output
    assert output.count("freed 32 MiB") == 2


def test_nothing_waits_for_the_device(printed):
    assert printed.count("sum 2 while waiting: True") == 2


def test_a_call_with_an_event_returns_while_the_gpu_is_held(printed):
    assert (printed.count("returned with 2.0"), printed.count("returned with 1.0")) == (2, 1)


def test_a_launch_grows_with_the_backlog(printed):
    assert printed.count("groups 1 then 2.0") == 2, printed


@pytest.mark.parametrize("caller", ["xla", "torch"])
def test_nothing_can_be_saved_after_a_call_that_ended_early_has_failed(caller):
    with Launch(2, [TESTS / "programs" / "gpu_guard.py", caller, "fails"], with_doubles()) as job:
        job.wait_for("nothing was saved: cuStreamSynchronize gave error 719", 30)
        assert "so that no wrong value can be saved" in job.output


def test_a_stall_on_the_gpu_is_reported_after_the_call_has_returned():
    env = with_doubles(HOROVOD_STALL_SHUTDOWN_TIME_SECONDS="3")
    with Launch(2, [TESTS / "programs" / "gpu_guard.py", "torch", "freezes"], env) as job:
        assert job.wait(60) != 0 and "saved" not in job.output
        assert "is not responding" in job.output and "waits for allreduce 'sum'" in job.output


def test_ranks_that_disagree_on_the_device():
    output = run(2, [SCENARIOS, "disagrees"], env=with_doubles())
    assert output.count("'w': rank 0 has it on the CPU but rank 1 has it on the GPU.") == 2
    assert output.count("then 2.0") == 2


@pytest.mark.parametrize(
    "scenario, layout, version, rank_0, fails_at, aborts",
    [
        pytest.param("trains", 2, 22703, "", 5, 2, id="blocking"),
        pytest.param("trains", "1+1", 21803, "", 5, 2, id="non-blocking"),
        pytest.param("trains", 2, 22703, "DOUBLE_NCCL_HANG_AT=6", 5, 2, id="held in a call"),
        pytest.param("trains", 2, 22703, "DOUBLE_NCCL_HANG_AT=0", 0, 1, id="held in the set-up"),
        pytest.param("pipes", "1+1", 21803, "", 5, 2, id="a message"),
        pytest.param(
            "pipes", 2, 22703, "DOUBLE_NCCL_HANG_AT=6", 5, 2, id="a message held in a call"
        ),
    ],
)
def test_an_nccl_error_on_one_rank_raises_on_all(
    scenario, layout, version, rank_0, fails_at, aborts
):
    """The peer of the failed rank sees only that its own NCCL call never ends."""
    # The first rank to exit after a fault ends the job, so both wait for the other's report.
    program = "import runpy, time; runpy.run_module('programs.gpu_doubles', None, '__main__')\n"
    program += "time.sleep(60)"
    python = python_with(rank_0, f"DOUBLE_NCCL_FAIL_AT={fails_at}")
    env = with_doubles(DOUBLE_NCCL_VERSION=str(version))
    with Launch(layout, ["-c", program, scenario], env, python=python) as job:
        job.wait_for("raised:", count=2)
        assert job.output.count("the communicator was aborted") == aborts, job.output
        raised = [line for line in job.output.splitlines() if line.startswith("raised:")]
        assert len(raised) == 2 and all(
            "rank 1 on" in line and "NCCL error 6" in line for line in raised
        )


@pytest.mark.parametrize(
    "env, lines",
    [
        ({}, ["CUDA:        driver for 12.4", "NCCL:        2.27.3 (", "GPU tensors: NCCL\n"]),
        (
            {"DOUBLE_GPU_COUNT": "1", "DOUBLE_NCCL_VERSION": "2708"},
            ["2.7.8 (", "ranks 0 and 1 share a GPU"],
        ),
        ({"CUDA_VISIBLE_DEVICES": "", "_HVD_TF_CUDA_DOUBLE": "none"}, ["no driver", "no GPU"]),
    ],
)
def test_info(env, lines):
    output = run(2, ["-m", "hvd_tf", "info"], env=with_doubles(**env))
    for line in ["with our ops loaded", "MPI:  ", "Vector code:", "Rank 1: ", *lines]:
        assert line in output
    assert ("GPU 0: Double at" in output) == ("no GPU" not in lines)


def test_what_is_built(monkeypatch):
    import hvd_tf as hvd

    monkeypatch.setenv("_HVD_TF_CUDA_DOUBLE", "none")
    assert (hvd.cuda_built(), hvd.nccl_built()) == (False, 0)
    for name in ["_HVD_TF_CUDA_DOUBLE", "HVD_TF_NCCL"]:
        monkeypatch.setenv(name, with_doubles()[name])
    assert (hvd.cuda_built(), hvd.nccl_built()) == (True, 22703)
    monkeypatch.setenv("HVD_TF_NCCL", "/no/such.so")
    with pytest.raises(ValueError, match="HVD_TF_NCCL must be .*'/no/such.so'"):
        hvd.init()


def test_the_nccl_that_pip_installed_is_found(tmp_path, monkeypatch):
    library = tmp_path / "nvidia" / "nccl" / "lib" / "libnccl.so.2"
    library.parent.mkdir(parents=True)
    library.symlink_to(with_doubles()["HVD_TF_NCCL"])
    monkeypatch.syspath_prepend(str(tmp_path))
    assert (gpu.nccl_library(), gpu.nccl_version()) == (str(library), 22703)
