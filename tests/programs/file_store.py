"""Starts one process for each host named, and joins them through a store of files."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

from harness.arrays import allreduce

import hvd_tf as hvd
from hvd_tf._core.bootstrap import mpi
from hvd_tf._core.bootstrap.store import Store


class FileStore(Store):
    def __init__(self, folder, rank, size):
        self._folder, self._rank, self._size, self._barriers = Path(folder), rank, size, 0

    def exchange(self, entries):
        self._barriers += 1
        draft = self._folder / f"draft{self._rank}"
        draft.write_text(json.dumps(entries))
        draft.rename(self._folder / f"barrier{self._barriers}-{self._rank}")
        while True:
            paths = list(self._folder.glob(f"barrier{self._barriers}-*"))
            if len(paths) == self._size:
                return {k: v for path in paths for k, v in json.loads(path.read_text()).items()}
            time.sleep(0.01)


def work(rank, folder, *hosts):
    mpi.start_from_store(FileStore(folder, rank, len(hosts)), rank, len(hosts), hosts[rank])
    hvd.init()
    place = f"local {hvd.local_rank()} of {hvd.local_size()}"
    os.write(1, f"rank {hvd.rank()}: {place}, sum {allreduce(rank)}\n".encode())
    if rank == 0:
        time.sleep(0.5)
        print("rank 0: outlived its peers' scripts")


if "RANK" in os.environ:
    work(int(os.environ["RANK"]), *sys.argv[1:])
else:
    environments = [{**os.environ, "RANK": str(rank)} for rank in range(len(sys.argv[2:]))]
    ranks = [subprocess.Popen([sys.executable, *sys.argv], env=env) for env in environments]
    sys.exit(any([rank.wait() for rank in ranks]))
