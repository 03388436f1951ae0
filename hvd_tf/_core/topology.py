"""Where each rank runs, and what it shares with its neighbours."""

import collections
import os
import socket
from typing import List, NamedTuple, Optional

from hvd_tf._core.bootstrap.communicator import Communicator


class Neighbour(NamedTuple):
    """A rank on this host, as it was at ``init``."""

    cores: List[int]
    visible_gpus: Optional[str]


class Topology(NamedTuple):
    rank: int
    leaders: List[int]  # for each rank, the lowest rank on its host
    hostnames: List[str]
    local_rank: int  # this rank's place among its neighbours
    slot: int  # what scripts get as the local rank. It differs only in an elastic job
    neighbours: List[Neighbour]  # by local rank, this one included
    is_elastic: bool = False  # whether the ranks may change while this process lives

    @property
    def size(self) -> int:
        return len(self.leaders)

    @property
    def local_size(self) -> int:
        return len(self.neighbours)

    @property
    def host_sizes(self) -> List[int]:
        return list(collections.Counter(self.leaders).values())

    @property
    def cross_ranks(self) -> List[int]:
        """The ranks that have the same local rank as this one."""
        seen: collections.Counter = collections.Counter()
        ranks = []
        for rank, leader in enumerate(self.leaders):
            if seen[leader] == self.local_rank:
                ranks.append(rank)
            seen[leader] += 1
        return ranks

    def gpu_sharers(self) -> List[int]:
        """The local ranks that see the same GPUs as this one, or none if that has since changed."""
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        sharers = [i for i, peer in enumerate(self.neighbours) if peer.visible_gpus == visible]
        return sharers if self.local_rank in sharers else []

    def choose_gpu(self, visible_count: int) -> int:
        sharers = self.gpu_sharers()
        place = sharers.index(self.local_rank) if 0 < len(sharers) < self.local_size else self.slot
        return place % visible_count if visible_count else place

    @property
    def core_share(self) -> int:
        return max(1, self.own_cores)

    @property
    def own_cores(self) -> int:
        """This rank's share of the cores that it may run on."""
        users = collections.Counter(core for peer in self.neighbours for core in peer.cores)
        share = sum(1 / users[core] for core in self.neighbours[self.local_rank].cores)
        return int(share + 1e-9)


def discover(comm: Communicator, host_comm: Communicator) -> Topology:
    cores = sorted(os.sched_getaffinity(0))
    here = host_comm.gather([comm.rank, cores, os.environ.get("CUDA_VISIBLE_DEVICES")])
    everywhere = comm.gather([here[0][0], socket.gethostname()])
    return Topology(
        rank=comm.rank,
        leaders=[leader for leader, _ in everywhere],
        hostnames=[hostname for _, hostname in everywhere],
        local_rank=host_comm.rank,
        slot=host_comm.rank if comm.slot is None else comm.slot,
        neighbours=[Neighbour(*facts) for _, *facts in here],
        is_elastic=comm.is_elastic,
    )
