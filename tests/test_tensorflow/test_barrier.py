"""No rank passes a barrier before all have reached it."""

import time

from harness.graphs import SEVERAL, session
from harness.ranks import on

import hvd_tf as hvd


@on(*SEVERAL)
def test_barrier(tmp_path):
    time.sleep(0.1 * hvd.rank())
    (tmp_path / str(hvd.rank())).touch()
    with session() as s:
        s.run(hvd.barrier())
    assert len(list(tmp_path.iterdir())) == hvd.size()
    hvd.barrier()
