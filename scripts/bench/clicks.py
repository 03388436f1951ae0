"""The click-through model of the benchmarks for sharded tables: its sizes, and its data."""

from typing import Tuple

import numpy as np

TABLES, ROWS, WIDTH = 26, 300_000, 64  # 4 GB with Adagrad's slots
HIDDEN, BATCH, BATCHES, RATE = 64, 1024, 16, 0.05


def batches(
    rank: int, rows: int, tables: int = TABLES, size: int = BATCH
) -> Tuple[np.ndarray, ...]:
    """Ids by Zipf's law, the most frequent first. A click depends on the first table's id."""
    chances = np.arange(1, rows + 1) ** -1.2
    ids = np.random.RandomState(rank).choice(
        rows, (BATCHES, size, tables), p=chances / chances.sum()
    )
    return ids, np.float32(ids[..., :1] % 2)
