"""Generated training programs against one process. TORCH_SEEDS=N runs that many, not 24."""

import os
from unittest import mock

import pytest
import torch
from harness.ranks import on

from hvd_tf._core.training import sharding
from test_torch.test_training.programs import Program

SEEDS, SEEDS_PER_TEST = int(os.environ.get("TORCH_SEEDS", 24)), 12


@on(2, "2+1")
@pytest.mark.parametrize("first", range(0, SEEDS, SEEDS_PER_TEST))
@pytest.mark.parametrize("sharded", [False, True])
@mock.patch.object(sharding, "MIN_ELEMENTS", 10)
def test_a_generated_program_matches_one_process(first, sharded):
    for seed in range(first, first + SEEDS_PER_TEST):
        program = Program(seed, False, sharded)
        try:
            actual, expected = program.run(), Program(seed, alone=True).run()
            torch.testing.assert_close(actual, expected, atol=1e-8, rtol=1e-8)
        except Exception as error:
            raise AssertionError(
                f"seed {seed}, {program.options}: {' / '.join(program.log)}"
            ) from error
