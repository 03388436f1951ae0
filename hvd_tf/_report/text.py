"""The findings in words."""

from typing import List, Tuple

import numpy as np

from hvd_tf._report.analysis import Findings

SHOWN = 10


def duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds >= 0.9995 else f"{seconds * 1000:.3g} ms"


def size(count: float) -> str:
    power = min(3, max(0, int(count).bit_length() - 1) // 10)
    return f"{count / 1024**power:.4g} {['B', 'KiB', 'MiB', 'GiB'][power]}"


def headlines(found: Findings) -> List[str]:
    waiting, moving = np.mean(list(found.shares.values()), axis=0)
    lines = [
        f"{found.collectives:,} collectives on {len(found.shares)} ranks, "
        f"over {duration(found.seconds)}.",
        f"On average, a rank spent {waiting:.0%} of the time waiting for peers, "
        f"and {moving:.0%} moving bytes.",
        "No one rank keeps the others waiting.",
    ]
    if found.straggler:
        rank, typical, count = found.straggler
        lines[-1] = (
            f"The others wait for rank {rank}: it was late by about {duration(typical)}, "
            f"{count:,} times."
        )
    if found.delays:
        worst = max(found.delays, key=lambda delay: delay.seconds)
        lines.append(
            f"The longest wait was {duration(worst.seconds)}, for rank {worst.rank} to ask for "
            f"{worst.tensor!r}, at {worst.at:.1f} s."
        )
    if found.is_bound_by_link:
        lines.append(
            "The job mostly waits for the link between its hosts. DistributedOptimizer sends far "
            "fewer bytes with compression=hvd.Compression.low_rank(4) or sync_every=32, which "
            "change the arithmetic. See docs/slow-links.md."
        )
    return lines


def shown_ranks(found: Findings) -> List[Tuple[int, Tuple[float, float]]]:
    """In a large job, only the ranks that wait least (the slow ones) and those that wait most."""
    ranks = sorted(found.shares.items(), key=lambda item: item[1])
    return sorted(dict(ranks[:SHOWN] + ranks[-SHOWN:]).items())


def render(found: Findings) -> str:
    lines = [*headlines(found), "", "Rank  Waiting  Moving"]
    lines += [f"{rank:4}  {wait:7.0%}  {move:6.0%}" for rank, (wait, move) in shown_ranks(found)]
    lines += ["", "   Moving    Calls       Size  Costliest tensors"]
    lines += [
        f"{duration(each.moving):>9}  {each.calls:7,}  {size(each.bytes):>9}  {each.name!r}"
        for each in found.tensors[:SHOWN]
    ]
    return "\n".join(lines)
