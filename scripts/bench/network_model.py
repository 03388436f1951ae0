"""What an allreduce sends between hosts, and how long that takes on a link, in seconds."""

import itertools
import math
from typing import List, NamedTuple, Tuple

from harness.hosts import Link

# These follow the engine: negotiation/eager.h, and grid.cc and router.cc in transport/network/.
RADIX = 8
EAGER_BYTES = 8 * 2**10
SPARE_BYTES = 128 * 2**10
MOST_SIBLINGS = 16
SLICE_BYTES = (2 * 2**10, 60 * 2**10)
WINDOW_BYTES = 8 * 2**20
# The share of a link's rate that large tensors reach on two hosts.
EFFICIENCY = 0.95


class Traffic(NamedTuple):
    """What the busiest host sends. It receives as much."""

    peers: int
    messages: int
    bytes: float


def grid(hosts: int) -> Tuple[List[int], bool]:
    """The siblings at each level, and whether some rows have a spare host."""
    shapes = [([hosts], False)] if hosts <= MOST_SIBLINGS else []
    for upper_levels in itertools.count(1):
        if shapes:
            break
        for radix in range(2, MOST_SIBLINGS + 1):
            columns, spares = divmod(hosts, radix**upper_levels)
            if MOST_SIBLINGS // 2 <= columns <= MOST_SIBLINGS:
                shapes.append(([columns] + [radix] * upper_levels, spares > 0))
    return min(shapes, key=lambda shape: (shape[1], sum(shape[0])))


def is_swapped(size: int, hosts: int) -> bool:
    """Whether all siblings swap the whole tensor, rather than send slices to their owners."""
    radices, _ = grid(hosts)
    return size * (sum(radices) - len(radices) - 1) <= SPARE_BYTES * len(radices)


def slice_bytes(size: int, hosts: int) -> float:
    return min(max(size / grid(hosts)[0][0], SLICE_BYTES[0]), SLICE_BYTES[1])


def traffic(size: int, hosts: int) -> Traffic:
    """After the agreement."""
    radices, has_spares = grid(hosts)
    siblings = [radix - 1 for radix in radices]
    siblings[0] += has_spares
    peers = sum(siblings)
    if is_swapped(size, hosts):
        return Traffic(peers, peers * math.ceil(size / SLICE_BYTES[1]), peers * size)
    slices = held = math.ceil(size / slice_bytes(size, hosts))
    messages = 0
    for radix, others in zip(radices, siblings):
        # It sends up the slices that it is not the next delegate for, and the rest down.
        kept = math.ceil(held / radix)
        messages += held - kept + kept * others
        held = kept
    return Traffic(peers, messages, messages * size / slices)


def rounds(hosts: int) -> int:
    """The hops of an agreement."""
    return math.ceil(math.log(hosts, RADIX) - 1e-9)


def offers(hosts: int) -> int:
    """The messages that a host sends in an agreement, each to another peer."""
    return sum(min(RADIX - 1, (hosts - 1) // RADIX**hop) for hop in range(rounds(hosts)))


def limit(size: int, hosts: int, link: Link) -> float:
    """The time that the bytes of the best algorithm spend on a link."""
    return 2 * (hosts - 1) / hosts * size * 8 / link.bits_per_second


def hops(size: int, hosts: int) -> int:
    """One-way trips, one after another, to agree on a batch and to move it."""
    if hosts <= RADIX and size <= EAGER_BYTES:
        return rounds(hosts)
    radices, has_spares = grid(hosts)
    return rounds(hosts) + len(radices) + (has_spares if is_swapped(size, hosts) else len(radices))


def predict(size: int, hosts: int, link: Link, batches: int = 1, per_message: float = 0) -> float:
    """The link, the core that handles the messages and the window work at once, so the slowest
    of them counts.
    """
    sent, byte_seconds = traffic(size, hosts), 8 / link.bits_per_second
    on_link = sent.bytes * byte_seconds / EFFICIENCY
    is_eager = hosts <= RADIX and size <= EAGER_BYTES
    on_core = 0 if is_eager else 2 * sent.messages * per_message
    # On its way up and down, a slice waits for a delegate to serve each of its peers.
    trip = 2 * (len(grid(hosts)[0]) * link.delay + sent.peers * SLICE_BYTES[1] * byte_seconds)
    in_window = size / WINDOW_BYTES * trip
    for_each_batch = hops(size // batches, hosts) * link.delay + 2 * offers(hosts) * per_message
    return batches * for_each_batch + max(on_link, on_core, in_window)
