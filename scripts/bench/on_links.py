"""The suites between hosts, on TensorFlow 1.15."""

import math
from typing import Any, Dict, List

import cases
import network_model
from against_horovod import HOROVOD, both, ours, rows_of
from cases import CHAIN, OVERLAP, RESNET, TABLE
from contest import Contender, Figures, hold, print_table
from harness.hosts import Link
from series import Series, ratio

# In slowed time, these hold as many bytes in flight as 100 Gbit/s with 25 us.
FAST, SLOW = Link(1e9, 0.0025), Link(0.5e9, 0.005)
LINKS = {2: FAST, 4: FAST, 8: SLOW}
LARGE = [RESNET, "128 MiB"]
SMALL = ["one float", CHAIN, "1,000 tensors of 1 KiB"]
# Little or no fusion pays the latency for every few tensors, so more hosts get only these.
SETTINGS_FOR_MANY = ["defaults", "cycle 0, one thread"]
# What the test bed adds to wake a sleeping thread, for each hop and once a step. Fitted to the
# chain and to one float on two hosts.
HOP_SECONDS, STEP_SECONDS = 0.00038, 0.00054
PROBE_BYTES = 64 * 2**20
BBR_PERIOD_MS = 10_000  # between the pauses in which a connection measures its round trip


def one_rank_each(hosts: int) -> str:
    return "+".join("1" * hosts)


def on_link(contenders: Dict[str, Contender], link: Link, **env: str) -> Dict[str, Contender]:
    """The hosts share cores, so MPI must yield them while it waits."""
    env.update(LINK_HAS_DELAY="1", OMPI_MCA_mpi_yield_when_idle="1")
    return {
        name: each._replace(link=link, env={**each.env, **env}) for name, each in contenders.items()
    }


def size_of(name: str) -> int:
    return cases.total_bytes(TABLE[name][0])


def limit_ms(name: str, hosts: int, link: Link) -> float:
    return network_model.limit(size_of(name), hosts, link) * 1000


def predicted_ms(name: str, hosts: int, link: Link, without_link: Figures) -> float:
    shapes, depth = TABLE[name]
    link = link._replace(delay=link.delay + HOP_SECONDS)
    # A step's first gradient leaves at once, and the others follow in a second batch.
    on_network = depth * network_model.predict(size_of(name), hosts, link, min(len(shapes), 2))
    return (on_network + STEP_SECONDS) * 1000 + without_link.get(name, 0)


def links(options: Any) -> None:
    names = options.cases or SMALL + LARGE
    small = [name for name in names if name in SMALL]
    for hosts in options.hosts:
        link, layout = LINKS[hosts], one_rank_each(hosts)
        settings = options.setting or (SETTINGS_FOR_MANY if hosts > 2 else list(HOROVOD))
        contenders = on_link(both(names, layout, settings), link)
        if small:
            contenders["no link"] = ours(small, layout)
        times = hold(contenders, options.rounds)
        rows = []
        for name, mine, _, best, setting, _, gain in rows_of(times, names):
            shares: List[Any] = [ratio(100 * limit_ms(name, hosts, link), x) for x in (mine, best)]
            shares = shares if name in LARGE else ["", ""]
            model = predicted_ms(name, hosts, link, times.get("no link", {}))
            rows.append([name, mine, shares[0], best, shares[1], setting, gain, model])
        header = ["Case", "hvd_tf", "% of limit", "Horovod, best", "% of limit", "Its setting"]
        title = f"{hosts} hosts, {link.bits_per_second / 1e9:g} Gbit/s, {link.delay * 1000:g} ms"
        print_table(title, [*header, "Ratio", "Model"], rows)


def bbr(options: Any) -> None:
    """The job runs alone, since a connection that is idle between turns skips its pause."""
    rows = []
    for hosts in options.hosts:
        link = LINKS[hosts]._replace(congestion_control="bbr")
        limit = limit_ms(RESNET, hosts, link)
        before_pauses = math.ceil(BBR_PERIOD_MS / limit)
        job = on_link({"": ours([RESNET], one_rank_each(hosts))}, link)
        steps: Any = hold(job, before_pauses + 2 * options.rounds)[""][RESNET]
        times = steps.rounds[before_pauses:]
        shares = [100 * limit / times.mean(), ratio(100 * limit, Series(times))]
        rows.append([str(hosts), times.mean(), *shares])
    header = ["Hosts", "The mean step", "% of limit", "That of single steps"]
    print_table(f"{RESNET} under BBR", header, rows)


def network(options: Any) -> None:
    each_collective(options.rounds)
    overlap(options.rounds)


def each_collective(rounds: int) -> None:
    probe = on_link({"": Contender("link_probe.py", [], one_rank_each(4))}, FAST)
    # The share of the 64 MiB that the busiest link must carry.
    shares = {"plain TCP": 1, "allreduce": 1.5, "broadcast": 1}
    rows = []
    for name, ms in hold(probe, rounds)[""].items():
        limit = shares.get(name, 0.75) * PROBE_BYTES * 8000 / FAST.bits_per_second
        rows.append([name, ms, ratio(100 * limit, ms)])
    header = ["64 MiB", "hvd_tf", "% of limit"]
    print_table("Each collective on 4 hosts, 1 Gbit/s, 2.5 ms", header, rows)


def overlap(rounds: int) -> None:
    seconds = network_model.limit(cases.total_bytes(cases.OVERLAP_SHAPES), 2, FAST)
    contenders = both([OVERLAP], "1+1", ["defaults", "cycle 0"])
    contenders["no communication"] = Contender("graph_steps.py", ["none", OVERLAP], "1+1")
    times = hold(on_link(contenders, FAST, BACKWARD_SECONDS=str(seconds)), rounds)
    computing: Any = times["no communication"][OVERLAP]
    longer = Series(computing.rounds.clip(seconds * 1000))
    steps = {"the gradients at the link's rate": seconds * 1000}
    steps.update({name: each[OVERLAP] for name, each in times.items()})
    rows = [[name, ms, ratio(ms, longer)] for name, ms in steps.items()]
    print_table(
        "Overlap on 2 hosts, 1 Gbit/s, 2.5 ms", ["Step", "ms", "Times the longer part"], rows
    )


def projection(_: Any) -> None:
    link, per_message = Link(100e9, 25e-6), 1e-6
    rows = []
    for hosts in (8, 64, 1021, 1024):
        peers = network_model.traffic(size_of(RESNET), hosts).peers
        one = network_model.predict(4, hosts, link, 1, per_message) * 1000
        large = network_model.predict(size_of(RESNET), hosts, link, 2, per_message) * 1000
        limit = limit_ms(RESNET, hosts, link)
        rows.append([f"{hosts:,}", peers, one, large, limit, 100 * limit / large])
    header = ["Hosts", "Peers", "One float", "ResNet-50", "Its limit", "% of limit"]
    print_table(
        "Projected for 100 Gbit/s, 25 us, and 1 us of a core for each message", header, rows
    )
