"""Jobs that choose their process sets at init. The argument names one."""

import sys
import time

import pytest
from mpi4py import MPI

import hvd_tf as hvd


def ranks_in(process_set):
    return hvd.allgather_object(MPI.COMM_WORLD.rank, process_set=process_set)


def static():
    world = MPI.COMM_WORLD
    for wrong in ([[0], [0]], [[0, 1, 2, 3]], [[world.rank]]):
        with pytest.raises(ValueError):
            hvd.init(process_sets=list(map(hvd.ProcessSet, wrong)))
        assert hvd.size() == 4 and ranks_in(hvd.global_process_set) == [0, 1, 2, 3]
    half = hvd.ProcessSet(world.Split(world.rank % 2))
    with pytest.raises(NotImplementedError):
        hvd.init(process_sets=[half])
    most = hvd.ProcessSet([1, 2, 3])
    hvd.init(world, [most, half])
    assert (most.process_set_id, half.process_set_id) == (1, 2 + world.rank % 2)
    assert ranks_in(half) == half.ranks == [world.rank % 2, world.rank % 2 + 2]
    assert not most.included() or ranks_in(most) == [1, 2, 3]
    with pytest.raises(ValueError, match="dynamic"):
        hvd.add_process_set([0])
    with pytest.raises(ValueError, match="not given to the first init"):
        hvd.init(process_sets=[hvd.ProcessSet([0])])
    hvd.shutdown()
    assert most.process_set_id is None

    first = hvd.ProcessSet([0])
    hvd.init(half.mpi_comm, [first])
    assert ranks_in(hvd.global_process_set) == half.ranks
    assert not first.included() or ranks_in(first) == half.ranks[:1]
    sys.stdout.write("all is well\n")


def stalls():
    pair = hvd.ProcessSet([1, 2])
    hvd.init(process_sets=[pair])
    ranks_in(pair) if hvd.rank() == 1 else time.sleep(60)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
