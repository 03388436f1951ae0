"""A barrier that names the ranks that do not come. They report to the group's first, as in Gloo."""

import functools
import time
from typing import Any, List

import torch

from hvd_tf._core import job
from hvd_tf._core.errors import HorovodInternalError
from hvd_tf._torch.ops import send_receive


def run(name: str, process_set: Any, ranks: List[int], seconds: float, names_all: bool) -> None:
    deadline = time.monotonic() + seconds
    send = functools.partial(send_receive.start_send, name=name, process_set=process_set)
    recv = functools.partial(send_receive.start_recv, name=name, process_set=process_set)
    first, *others = ranks
    is_missing = torch.zeros(len(ranks), dtype=torch.bool, device="cpu")  # by rank in the group
    nothing = is_missing[:0]
    if job.rank() == first:
        reports = [recv(nothing, rank) for rank in others]
        for index, report in enumerate(reports, 1):
            is_missing[index] = not _arrives(report, deadline)
        answers = [send(is_missing, rank) for rank, late in zip(others, is_missing[1:]) if not late]
        for answer in answers:
            _arrives(answer, time.monotonic() + seconds)
    else:
        answer = recv(is_missing, first)
        is_heard = _arrives(send(nothing, first), deadline)
        # The first rank may have come only now, and waits as long for the rest.
        if not _arrives(answer, time.monotonic() + 2 * seconds * is_heard):
            is_missing[0] = True
    missing = is_missing.nonzero().flatten().tolist()
    if missing:
        who = f"Ranks {', '.join(map(str, missing))}" if names_all else f"Rank {missing[0]}"
        raise RuntimeError(f"{who} failed to pass monitoredBarrier in {seconds * 1000:.0f} ms.")


def _arrives(message: send_receive.Message, deadline: float) -> bool:
    """Withdraws a message that is late, so that nothing stays pending."""
    if not message.wait_on_host(max(0, deadline - time.monotonic())):
        message.cancel()
    try:
        message.result()
    except HorovodInternalError:
        return False
    return True
