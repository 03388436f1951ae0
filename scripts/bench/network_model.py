"""How long an allreduce takes between hosts, from a link's delay and rate. Times are in seconds."""

import math

from harness.hosts import Link

# These follow the engine: negotiation/eager.h and transport/network/router.cc.
RADIX = 8
EAGER_BYTES = 8 * 2**10
SPARE_BYTES = 128 * 2**10
MOST_DIRECT_HOSTS = 16
ROTATION_BYTES = 2 * 2**20
SLICE_BYTES = (2 * 2**10, 60 * 2**10)
# The share of a link's rate that large tensors reach on two hosts.
EFFICIENCY = 0.95


def limit(size: int, hosts: int, link: Link) -> float:
    """The time that the bytes of the best algorithm spend on a link."""
    return 2 * (hosts - 1) / hosts * size * 8 / link.bits_per_second


def hops(size: int, hosts: int) -> int:
    """One-way trips, one after another, to agree on a batch and to move it."""
    to_agree = math.ceil(math.log(hosts, RADIX) - 1e-9)
    if hosts <= RADIX and size <= EAGER_BYTES:
        return to_agree
    is_direct = hosts <= MOST_DIRECT_HOSTS and size * (hosts - 2) <= SPARE_BYTES
    return to_agree + (1 if is_direct else 2)


def messages(size: int, hosts: int) -> float:
    """Sent and received by the busiest host."""
    piece = min(max(min(size, ROTATION_BYTES) / hosts, SLICE_BYTES[0]), SLICE_BYTES[1])
    owned = math.ceil(size / piece / hosts)
    return 2 * (size / piece + owned * (hosts - 1))


def predict(size: int, hosts: int, link: Link, batches: int = 1, per_message: float = 0) -> float:
    """A host sends messages while its link is busy, so the longer of the two counts."""
    moving = max(limit(size, hosts, link) / EFFICIENCY, messages(size, hosts) * per_message)
    return batches * hops(size // batches, hosts) * link.delay + moving
