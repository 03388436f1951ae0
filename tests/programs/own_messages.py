"""Three ranks. Two use hvd_tf, while messages of the script's own are on their way."""

import numpy as np
from harness.arrays import allreduce
from mpi4py import MPI

import hvd_tf as hvd

world = MPI.COMM_WORLD
pair = world.Split(world.rank // 2)
TAGS = [0, 1, 1000, 1001, world.Get_attr(MPI.TAG_UB)]


def use_hvd_tf(comm):
    alone = hvd.ProcessSet([1])
    hvd.init(comm, [alone])
    assert hvd.size() == 2 and allreduce(hvd.rank() + 1) == 3 and alone.size() == 1
    hvd.shutdown()


for own, comm in [(world, [0, 1]), (world, [1, 0]), (pair, pair)] if world.rank < 2 else []:
    peer, got = 1 - own.rank, np.zeros(1, np.int64)

    sends = [own.Isend(np.array([tag + 7], np.int64), peer, tag) for tag in TAGS]
    use_hvd_tf(comm)
    for tag in TAGS:
        own.Recv(got, peer, MPI.ANY_TAG)
        assert got[0] == tag + 7
    MPI.Request.Waitall(sends)

    anything = own.Irecv(got, MPI.ANY_SOURCE, MPI.ANY_TAG)
    use_hvd_tf(comm)
    own.Send(np.array([42], np.int64), peer)
    anything.Wait()
    assert got[0] == 42
world.Barrier()
print("all is well")
