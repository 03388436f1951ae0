"""A real framework, in a job that takes it to be newer than any that has been tested."""

import importlib.util

import pytest
from harness.launch import run

PROGRAM = """
import hvd_tf
from hvd_tf._core import tested_versions
tested_versions.NEWEST.update(TensorFlow=(1, 14), PyTorch=(1, 14))
{}
hvd_tf.init()
assert hvd_tf.allgather_object(1) == [1, 1]
"""


@pytest.mark.legs("tf1.15", "torch")
def test_a_job_warns_once():
    """PyTorch's layer is imported before init. TensorFlow's loads at its first use, after it."""
    if importlib.util.find_spec("tensorflow"):
        framework, lines = "TensorFlow", "hvd_tf.init(); hvd_tf.allreduce"
    else:
        framework, lines = "PyTorch", "import hvd_tf.torch"
    output = run(2, ["-W", "always", "-c", PROGRAM.format(lines)])
    assert output.count(f"hvd_tf has been tested up to {framework} 1.14, but this is") == 1, output
