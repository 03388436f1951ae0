"""Horovod's usual scripts under `hvdrun --max-restarts`. Their weights must equal NumPy's."""

import numpy as np
import pytest
from harness import restarts
from harness.legs import on_leg
from harness.restarts import recipe_job, resumed_from
from programs.restart_model import RATE, alone, in_rounds, with_adasum

STEPS = 12


def run(folder, recipe, deaths, answer=alone, size=2, **reference):
    """Returns what hvdrun has resumed from, and its output."""
    for death in deaths:
        (folder / f"die-{death}").touch()
    with recipe_job(folder, {"localhost": size}, recipe, STEPS, restarts=len(deaths)) as job:
        assert job.finish(lambda steps: answer(steps, **reference), 1e-9) == STEPS
        assert not list(folder.glob("die-*")) and "could not save" not in job.output, job.output
        return resumed_from(job), job.output


def newest_checkpoint(folder):
    import tensorflow as tf

    return tf.train.load_variable(tf.train.latest_checkpoint(str(folder / "out")), "passes")


@pytest.mark.legs("tf1.15", "tf2.15")
@pytest.mark.parametrize("recipe", ["monitored", "estimator", "run_config"])
def test_a_death_in_a_step_and_in_two_saves(tmp_path, recipe):
    resumed, output = run(tmp_path, recipe, ["step-1-6", "save-0-4", f"save-0-{STEPS}"])
    assert resumed == ["step 4", "step 6", f"step {STEPS}"], output
    assert newest_checkpoint(tmp_path) == STEPS


@pytest.mark.legs("tf1.15", "latest")
@pytest.mark.parametrize("recipe", ["helper", "supervisor", "our_supervisor", "by_hand"])
def test_rank_0_dies_in_a_step(tmp_path, recipe):
    resumed, output = run(tmp_path, recipe, ["step-0-5"])
    assert resumed == ["step 5"], output


@pytest.mark.legs("tf1.15", "latest")
def test_a_plain_session_loses_a_rank_between_two_steps(tmp_path):
    resumed, output = run(tmp_path, "session", ["between-0-4"])
    assert resumed == ["step 5"], output


@pytest.mark.legs("tf1.15")
@pytest.mark.parametrize(
    "recipe, size, answer", [("sharded", 3, alone), ("adasum", 2, with_adasum)]
)
def test_an_optimizer_that_communicates_after_its_update(tmp_path, recipe, size, answer):
    resumed, output = run(tmp_path, recipe, ["step-0-5"], answer, size)
    assert resumed == ["step 5"], output


@pytest.mark.legs("tf1.15")
@pytest.mark.parametrize("recipe", ["accumulating", "accumulating_helper"])
def test_an_accumulated_update_is_taken_again_from_its_first_pass(tmp_path, recipe):
    resumed, output = run(tmp_path, recipe, ["step-1-7"], passes=3)
    assert resumed == ["step 6"], output


@pytest.mark.legs("tf1.15", "tf2.15")
@pytest.mark.parametrize("death", ["between-0-6", "step-1-8"])
def test_an_estimator_skips_its_finished_stage_on_all_ranks(tmp_path, death):
    _, output = run(tmp_path, "in_stages", [death])
    assert output.count('"step": 0, "event": "step"') == 2, output


@pytest.mark.legs("tf1.15")
def test_a_hook_that_feeds_by_its_own_count_starts_from_the_first_line(tmp_path):
    _, output = run(tmp_path, "feeding_hook", ["step-1-5"])
    assert "counts in Python: `Feed.count` in hook" in output, output


@pytest.mark.legs("tf1.15")
def test_a_round_of_local_steps_is_taken_again_from_its_first(tmp_path):
    resumed, output = run(tmp_path, "in_rounds", ["step-1-7"], lambda x: in_rounds(x, 2, period=5))
    assert resumed == ["step 5"], output


@pytest.mark.legs("tf1.15")
def test_a_loop_that_counts_in_python_starts_from_its_first_line(tmp_path):
    _, output = run(tmp_path, "counting", ["step-1-5"])
    assert "first line, since the script counts in Python: `step` in session" in output, output


def halved(step):
    return RATE / 2 ** (step // 4)


@pytest.mark.parametrize("recipe", ["fit", on_leg("standalone_fit", "tf1.15")])
def test_fit_loses_a_rank_in_a_step_and_in_a_save(tmp_path, recipe):
    resumed, output = run(tmp_path, recipe, ["save-0-0", "step-1-6"], rate=halved)
    assert resumed == ["batch 4 of epoch 1", "batch 2 of epoch 2"], output
    for epoch in range(3):
        assert 4 * (epoch + 1) in np.load(tmp_path / f"epoch{epoch}.npy")


@pytest.mark.legs("tf1.15")
@pytest.mark.parametrize(
    "recipe, words",
    [("staged_fit", "trains more than once"), ("counting_fit", "a callback counts")],
)
def test_a_fit_that_cannot_be_handed_over(tmp_path, recipe, words):
    resumed, output = run(tmp_path, recipe, ["step-1-6"], rate=halved)
    assert not resumed and words in output, output


@pytest.mark.legs("latest")
def test_fit_takes_an_accumulated_update_again(tmp_path):
    resumed, output = run(tmp_path, "accumulating_fit", ["step-0-7"], rate=halved, passes=3)
    assert resumed == ["batch 2 of epoch 2"], output


@pytest.mark.legs("tf1.15")
def test_chaos(tmp_path):
    counts, _ = restarts.chaos(tmp_path, {"localhost": 2}, faults=3, seed=6)
    assert counts["in a recovery"]
