"""Which rank holds which rows of a table. ``shim/table_blocks.h`` computes the same."""

from typing import Any, Dict, List, NamedTuple, Tuple

from hvd_tf._core import job

CHUNK_BYTES = 2 << 20  # read or sent at once. malloc keeps several of those for each thread
_MOST_CHUNKS = 16  # of one block, since each becomes a file of a checkpoint


class Blocks(NamedTuple):
    """One block for each rank, since a checkpoint's slices are blocks of rows."""

    name: str
    rows: int
    width: int
    dtype: Any
    ranks: int
    number: int  # counts the tables. The first block has the most frequent ids, so it takes turns

    @property
    def rotation(self) -> int:
        return self.number % self.ranks

    def of(self, rank: int) -> range:
        short, long_blocks = divmod(self.rows, self.ranks)
        block = (rank - self.rotation) % self.ranks
        first = block * short + min(block, long_blocks)
        return range(first, first + short + (block < long_blocks))

    def own_shape(self) -> Tuple[int, int]:
        return len(self.of(job.rank())), self.width

    def chunks_of(self, rank: int) -> List[range]:
        block = self.of(rank)
        step = max(CHUNK_BYTES // (self.width * self.dtype.size), len(block) // _MOST_CHUNKS, 1)
        return [block[start : start + step] for start in range(0, len(block), step)]

    def slice_spec(self, rows: range) -> str:
        """As TensorFlow's checkpoints spell it."""
        return f"{self.rows} {self.width} {rows.start},{len(rows)}:0,{self.width}"

    def label(self) -> str:
        """What the ranks must agree on."""
        shape = f"{self.dtype.name} [{self.rows}, {self.width}]"
        return f"{self.name}: {shape}, beginning on rank {self.rotation}"

    def attributes(self, rank: int) -> Dict[str, Any]:
        """Those of the ops in ``shim/table_ids.h`` and ``table_rows.h``."""
        return dict(
            table=self.name, rows=self.rows, ranks=self.ranks, rotation=self.rotation, rank=rank
        )

    def __str__(self) -> str:
        return f"ShardedEmbedding {self.name!r}"
