"""The suites for ``low_rank`` and ``sync_every``, which train real models."""

import json
from statistics import mean
from typing import Any, Dict, List, Optional

from against_horovod import HOROVOD
from contest import Contender, hold, print_table
from harness.hosts import Link
from on_links import on_link, one_rank_each

PLAIN: Dict[str, int] = {}
RANK_4, EVERY_32, BOTH = dict(low_rank=4), dict(sync_every=32), dict(low_rank=12, sync_every=32)
# The settings of each task, and its number of seeds.
TRIALS = {
    "dense": ([PLAIN, RANK_4, EVERY_32, BOTH], 3),
    "convolutional": ([PLAIN, RANK_4, EVERY_32], 3),
    "transformer": ([PLAIN, dict(fp16=True, sync_every=13)], 1),
}
RACERS = [RANK_4, EVERY_32, dict(low_rank=12, sync_every=8)]
ONE_THREAD = {"SESSION_THREADS": "1"}
HOSTS, RACE_STEPS, TARGET = 4, 640, 0.85
DENSE_BYTES = 4 * (785 * 768 + 769 * 768 + 769 * 10)


def title(setting: Dict[str, int]) -> str:
    forms = {"low_rank": "`low_rank({})`", "sync_every": "`sync_every={}`", "fp16": "`fp16`"}
    return ", ".join(forms[key].format(x) for key, x in setting.items()) or "plain averaging"


def learner(module: str, runs: List[Dict[str, Any]], hosts: int, **env: str) -> Contender:
    arguments = [module, *map(json.dumps, runs)]
    return Contender("learning.py", arguments, one_rank_each(hosts), {**ONE_THREAD, **env})


def accuracy(options: Any) -> None:
    rows = []
    for task in options.cases or TRIALS:
        settings, seeds = TRIALS[task]
        runs = [dict(task=task, seed=seed, **x) for x in settings for seed in range(seeds)]
        contender = learner("hvd_tf", runs, 2, OMPI_MCA_mpi_yield_when_idle="1")
        results: List[Any] = list(hold({task: contender}, 0)[task].values())
        for i, setting in enumerate(settings):
            own = results[i * seeds : (i + 1) * seeds]
            scores = [100 * each["curve"][-1][1] for each in own]
            spread = f"{mean(scores):.2f}" + f" ({min(scores):.1f}–{max(scores):.1f})" * (seeds > 1)
            loss, sent = mean(x["curve"][-1][2] for x in own), mean(x["bytes"] for x in own)
            gain = mean(each["bytes"] for each in results[:seeds]) / sent
            rows.append([task, title(setting), spread, f"{loss:.4f}", sent / 1e6, gain])
    header = ["Model", "Exchange", "Test accuracy in %", "Test loss", "MB sent", "Times fewer"]
    print_table("What fewer bytes cost", header, rows)


def race(options: Any) -> None:
    timed = [dict(task="dense", is_timed=True)]
    computing = hold({"": learner("none", timed, HOSTS)}, 5)[""]["step"] / 1000
    # The link then adds nine times the computation to a step.
    link = Link(8 * DENSE_BYTES * 2 * (HOSTS - 1) / HOSTS / (9 * computing), 0.00025)
    tried = {
        name: learner("horovod.tensorflow", [dict(timed[0], fp16=True)], HOSTS, **env)
        for name, env in HOROVOD.items()
        if name in (options.setting or HOROVOD)
    }
    tried["plain"] = learner("hvd_tf", timed, HOSTS)
    steps = {k: x["step"] for k, x in hold(on_link(tried, link), options.rounds // 3).items()}
    plain = steps.pop("plain")
    best = min(steps, key=steps.__getitem__)

    def racer(module: str, env: Any = (), **setting: Any) -> Contender:
        run = dict(task="dense", steps=RACE_STEPS, steps_between_tests=32, **setting)
        return learner(module, [run], HOSTS, **dict(env))

    racers = {f"Horovod, fp16, {best}": racer("horovod.tensorflow", HOROVOD[best], fp16=True)}
    racers.update({f"hvd_tf, {title(x)}": racer("hvd_tf", **x) for x in RACERS})
    racers = on_link(racers, link)
    racers["hvd_tf, plain averaging, no link"] = racer("hvd_tf")._replace(layout=HOSTS)
    results: Any = hold(racers, 0)
    curves = {
        k: [x[:2] for x in run["curve"]] for k, each in results.items() for run in each.values()
    }
    times = {name: _time_to_target(curve) for name, curve in curves.items()}
    horovod, *_, unlinked = times.values()
    rows = [
        [
            name,
            own or "never",
            *(x / own if x and own else "" for x in (horovod, unlinked)),
            100 * curves[name][-1][1],
        ]
        for name, own in times.items()
    ]
    print_table(
        f"{HOSTS} hosts, {link.bits_per_second / 1e9:.2g} Gbit/s, on which a plain step takes "
        f"{plain:.3g} ms, and its computation {computing * 1000:.3g}",
        ["Job", f"Seconds to {TARGET:.0%}", "Ratio to Horovod", "To no link", "Last accuracy in %"],
        rows,
    )
    if options.plot:
        import plot

        plot.curves({k.replace("`", ""): x for k, x in curves.items()}, TARGET, options.plot)


def _time_to_target(curve: List[List[float]]) -> Optional[float]:
    return next((seconds for seconds, accuracy in curve if accuracy >= TARGET), None)
