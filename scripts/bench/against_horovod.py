"""The suites on TensorFlow 1.15, where Horovod is the peer."""

import math
import tempfile
from typing import Any, Dict, List, Sequence

import cases
import earlier
from cases import ONE_FLOAT, RESNET, SMALL_VARIABLES, STEPS, TABLE, TRAINING, unsharded
from contest import Contender, Figures, hold, mean_row, print_table
from series import pooled

HOROVOD = {
    "defaults": {},
    "cycle 0": {"HOROVOD_CYCLE_TIME": "0"},
    "cycle 0, no fusion": {"HOROVOD_CYCLE_TIME": "0", "HOROVOD_FUSION_THRESHOLD": "0"},
    "cycle 0, one thread": {"HOROVOD_CYCLE_TIME": "0", "SESSION_THREADS": "1"},
    "cycle 0.1, fusion 2 MB": {"HOROVOD_CYCLE_TIME": "0.1", "HOROVOD_FUSION_THRESHOLD": "2000000"},
    "cycle 5, fusion 256 MB": {"HOROVOD_CYCLE_TIME": "5", "HOROVOD_FUSION_THRESHOLD": "268435456"},
}
HEADER = ["Case", "hvd_tf", "Horovod, defaults", "Horovod, best", "Its setting"]
HEADER += ["Ratio to defaults", "Ratio to best"]


def ours(names: Sequence[str], layout: Any = 2, **options: Any) -> Contender:
    return Contender("graph_steps.py", ["hvd_tf", *names], layout, **options)


def peer(module: str, names: Sequence[str], layout: Any = 2, **options: Any) -> Contender:
    return Contender(
        "graph_steps.py", [module, *dict.fromkeys(map(unsharded, names))], layout, **options
    )


def both(
    names: Sequence[str], layout: Any, settings: Sequence[str] = tuple(HOROVOD)
) -> Dict[str, Contender]:
    sharded = [name for name in names if name != unsharded(name)]
    contenders = {"hvd_tf": peer("hvd_tf", names, layout)}
    if sharded:
        contenders["sharded"] = ours(sharded, layout)
    for setting in settings:
        env = {"HOROVOD_CACHE_CAPACITY": "8192", **HOROVOD[setting]}
        contenders[setting] = peer("horovod.tensorflow", names, layout, env=env)
    return contenders


def our_time(times: Dict[str, Figures], name: str) -> float:
    return times["hvd_tf" if name == unsharded(name) else "sharded"][unsharded(name)]


def rows_of(times: Dict[str, Figures], names: Sequence[str]) -> List[List[Any]]:
    rows = []
    for name in names:
        theirs = {each: times[each][unsharded(name)] for each in HOROVOD if each in times}
        best, setting = min(zip(theirs.values(), theirs))
        mine, usual = our_time(times, name), theirs.get("defaults", math.nan)
        rows.append([name, mine, usual, best, setting, usual / mine, best / mine])
    return rows


def table(options: Any) -> None:
    names = options.cases or [*TABLE, *cases.OTHERS, *STEPS]
    contenders = both(names, options.ranks, ["defaults", *(options.setting or list(HOROVOD)[1:])])
    if options.commit:
        contenders["earlier"] = earlier.at(options.commit, contenders["hvd_tf"])
    times = hold(contenders, options.rounds)
    sums, others, steps = (
        rows_of(times, [name for name in names if name in group])
        for group in (TABLE, cases.OTHERS, STEPS)
    )
    if len(sums) > 1:
        sums.append(mean_row(sums))
    titles = f"Allreduce at {options.ranks} ranks", "Other work", f"A {TRAINING}"
    for title, rows in zip(titles, (sums, others, steps)):
        if rows:
            print_table(title, HEADER, rows)
    if options.commit:
        earlier.compare(options.commit, times["hvd_tf"], times["earlier"])
    if options.plot:
        import plot

        plot.ratios([row for row in sums + others + steps if row[1]], options.plot)


def overhead(options: Any) -> None:
    """Pools several launches: one can compute a tenth faster than another, in all of its rounds."""
    names = options.cases or [RESNET, "SGD", "Adam", "Adam, sharded", SMALL_VARIABLES]
    contenders = {**both(names, options.ranks, []), "none": peer("none", names, options.ranks)}
    launches = [hold(contenders, options.rounds) for _ in range(options.launches)]
    rows = []
    for name in names:
        mine = pooled(our_time(times, name) for times in launches)
        floor = pooled(times["none"][unsharded(name)] for times in launches)
        rows.append([name, mine, floor, mine / floor])
    header = ["Case", "hvd_tf", "No communication", "Times as long"]
    print_table("Against no communication", header, rows)


def timeline(options: Any) -> None:
    with tempfile.NamedTemporaryFile() as trace:
        recording = ours(["SGD"], env={"HOROVOD_TIMELINE": trace.name})
        times = hold({"off": ours(["SGD"]), "on": recording}, options.rounds)
    off, on = (each["SGD"] for each in times.values())
    header = ["Case", "Off", "Recording", "Times as long"]
    print_table("The timeline", header, [[TRAINING, off, on, on / off]])


def scale(options: Any) -> None:
    one, counts = ONE_FLOAT, [2, 4, 8, 16]
    contenders = {
        f"{hosts} hosts": Contender("control_counts.py", [one, RESNET], "+".join(["1"] * hosts))
        for hosts in counts
    }
    columns = [f"{name}: {what}" for name in (one, RESNET) for what in ("messages", "bytes")]
    measured = [[each[c] for c in columns] for each in hold(contenders, options.rounds).values()]
    rows = [[str(hosts), *row] for hosts, row in zip(counts, measured)]
    header = ["Hosts", "Messages, one tensor", "Bytes", "Messages, 161 tensors", "Bytes"]
    print_table("Control traffic of the busiest host, in a step", header, rows)
