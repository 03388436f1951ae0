"""The suites for ``low_rank`` and ``sync_every``, which train real models."""

import json
import math
from statistics import mean
from typing import Any, Dict, List

import numpy as np
from against_horovod import HOROVOD
from contest import Contender, hold, print_table
from harness.hosts import Link
from on_links import on_link, one_rank_each
from series import Series

PLAIN: Dict[str, int] = {}
RANK_4, EVERY_32, BOTH = dict(low_rank=4), dict(sync_every=32), dict(low_rank=12, sync_every=32)
# The settings of each task, and its number of seeds.
TRIALS = {
    "dense": ([PLAIN, RANK_4, EVERY_32, BOTH], 3),
    "convolutional": ([PLAIN, RANK_4, EVERY_32], 3),
    "transformer": ([PLAIN, dict(fp16=True, sync_every=13)], 1),
}
RACERS = [RANK_4, EVERY_32, dict(low_rank=16, sync_every=16)]
YIELDING = {"OMPI_MCA_mpi_yield_when_idle": "1"}
ONE_THREAD = {"SESSION_THREADS": "1"}
HOSTS, RACE_STEPS, STEPS_IN_TURN, TARGET = 4, 640, 32, 0.85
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
        contender = learner("hvd_tf", runs, 2, **YIELDING)
        results: List[Any] = list(hold({task: contender}, 0)[task].values())
        for i, setting in enumerate(settings):
            own = results[i * seeds : (i + 1) * seeds]
            scores = [100 * each["accuracy"][0] for each in own]
            spread = f"{mean(scores):.2f}" + f" ({min(scores):.1f}–{max(scores):.1f})" * (seeds > 1)
            loss, sent = (mean(x[key][0] for x in own) for key in ("loss", "bytes"))
            gain = mean(each["bytes"][0] for each in results[:seeds]) / sent
            rows.append([task, title(setting), spread, f"{loss:.4f}", sent / 1e6, gain])
    header = ["Model", "Exchange", "Test accuracy in %", "Test loss", "MB sent", "Times fewer"]
    print_table("What fewer bytes cost", header, rows)


def step_times(contenders: Dict[str, Contender], rounds: int, steps: int) -> Dict[str, float]:
    return {name: each["seed 0"] / steps for name, each in hold(contenders, rounds).items()}


def timed(module: str, steps: int, env: Any = (), **setting: Any) -> Contender:
    run = dict(task="dense", steps_in_turn=steps, is_tested=False, **setting)
    return learner(module, [run], HOSTS, **{**YIELDING, **dict(env)})


def racer(module: str, seeds: range, env: Any = (), **setting: Any) -> Contender:
    run = dict(task="dense", steps=RACE_STEPS, steps_in_turn=STEPS_IN_TURN, target=TARGET)
    return learner(module, [{**run, **setting, "seed": x} for x in seeds], HOSTS, **dict(env))


def race(options: Any) -> None:
    computing = step_times({"": timed("none", STEPS_IN_TURN)}, 9, STEPS_IN_TURN)[""] / 1000
    # The link then adds nine times the computation to a step.
    link = Link(8 * DENSE_BYTES * 2 * (HOSTS - 1) / HOSTS / (9 * computing), 0.00025)
    settings = options.setting or list(HOROVOD)
    tried = {x: timed("horovod.tensorflow", 3, HOROVOD[x], fp16=True) for x in settings}
    tried = {**(tried if len(tried) > 1 else {}), "plain": timed("hvd_tf", 3)}
    steps = step_times(on_link(tried, link), 5, 3)
    plain, best = steps["plain"], min(settings, key=lambda name: steps.get(name, 0))

    seeds = range(1, 1 + options.launches)  # the racers' settings were chosen on seed 0
    theirs = racer("horovod.tensorflow", seeds, HOROVOD[best], fp16=True)
    racers = {f"Horovod, fp16, {best}": theirs}
    racers.update({f"hvd_tf, {title(x)}": racer("hvd_tf", seeds, **x) for x in RACERS})
    racers = on_link(racers, link)
    racers["hvd_tf, plain averaging, no link"] = racer("hvd_tf", seeds)._replace(layout=HOSTS)
    curves = {k: _curves(x) for k, x in hold(racers, RACE_STEPS // STEPS_IN_TURN).items()}
    times = {name: Series(list(map(_time_to_target, own)), True) for name, own in curves.items()}
    horovod, *_, unlinked = times.values()
    steps = {k: Series([len(x) * STEPS_IN_TURN for x in own]) for k, own in curves.items()}
    rows = [[name, own, steps[name], horovod / own, unlinked / own] for name, own in times.items()]
    print_table(
        f"{HOSTS} hosts, {link.bits_per_second / 1e9:.2g} Gbit/s, on which a plain step takes "
        f"{plain:.3g} ms, and its computation {computing * 1000:.3g}",
        ["Job", f"Seconds to {TARGET:.0%}", "Steps", "Ratio to Horovod", "To no link"],
        rows,
    )
    if options.plot:
        import plot

        plot.curves({k.replace("`", ""): x for k, x in curves.items()}, TARGET, options.plot)


def _curves(figures: Dict[str, Any]) -> List[List[Any]]:
    """For each seed, the seconds of training and the accuracy after each turn."""
    turns = [each for each in figures.values() if isinstance(each, Series)]
    runs = [each for each in figures.values() if isinstance(each, dict)]
    return [list(zip(np.cumsum(x.rounds) / 1000, run["accuracy"])) for x, run in zip(turns, runs)]


def _time_to_target(curve: List[List[float]]) -> float:
    return next((seconds for seconds, accuracy in curve if accuracy >= TARGET), math.inf)
