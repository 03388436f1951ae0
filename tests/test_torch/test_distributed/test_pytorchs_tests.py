"""PyTorch's own tests of a back end, from the installed package. PYTORCH_TESTS=regex picks some."""

import collections
import os
import re

from harness import launch

from test_torch.test_distributed.test_trainers import ENVIRONMENT, ONLY_LOOPBACK

# They expect Gloo's words. Ours name the missing rank, on every rank that came.
DIFFERENT = {
    "test_monitored_barrier_failure_order",
    "test_monitored_barrier_gloo",
    "test_monitored_barrier_gloo_rank_0_timeout",
}


def test_only_the_known_ones_fail(tmp_path):
    pattern = os.environ.get("PYTORCH_TESTS", "")
    program = [launch.TESTS / "programs" / "pytorchs_tests.py", "hvd_tf", tmp_path, pattern]
    output = launch.run(4, program, 600, env=ENVIRONMENT, under=ONLY_LOOPBACK)
    names = collections.defaultdict(set)
    for outcome, name in re.findall(r"^(passed|skipped|failed): (\w+)", output, re.MULTILINE):
        names[outcome].add(name)
    print({outcome: len(each) for outcome, each in names.items()})
    assert names["failed"] == {name for name in DIFFERENT if re.search(pattern, name)}, output
    assert pattern or len(names["passed"]) > 120, output
