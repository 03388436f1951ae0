"""The suites for ``ShardedEmbedding``."""

import json
import tempfile
from typing import Any, Dict, List

import clicks
from against_horovod import HOROVOD
from contest import Contender, hold, print_table
from harness.hosts import Link
from on_links import FAST, on_link, one_rank_each

ONE_THREAD = {"SESSION_THREADS": "1"}
SETTINGS = ["defaults", "cycle 0, one thread", "cycle 5, fusion 256 MB"]
# Four whole copies of the large tables, for each setting, would not fit in memory.
FEWER_ROWS = clicks.ROWS // 10
HEADER = ["Work", "Figure", "Against", "Ratio"]
LOOKUPS = {"a lookup for each table": False, "grouped_lookup": True}
Rows = List[List[Any]]


def trainer(module: str, layout: Any, env: Any = (), **run: Any) -> Contender:
    return Contender("table_steps.py", [module, json.dumps(run)], layout, dict(env))


def _horovod(setting: str) -> Dict[str, str]:
    return {"HOROVOD_CACHE_CAPACITY": "8192", **HOROVOD[setting]}


def _steps(contenders: Dict[str, Contender], options: Any) -> Dict[str, float]:
    return {name: each["step"] for name, each in hold(contenders, options.rounds).items()}


def _memory(options: Any) -> Rows:
    quarter, rows = 2 * 4 * clicks.TABLES * clicks.ROWS * clicks.WIDTH / 4 / 1e6, []
    with tempfile.TemporaryDirectory() as folder:
        for work in "saving", "resuming":
            job = trainer("hvd_tf", 4, measures=work, folder=folder)
            peak = hold({"": job}, 0)[""]["peak"] / 1e6
            rows.append([f"Peak MB at 4 ranks, {work}; a quarter", peak, quarter, peak / quarter])
    return rows


def _ours(layout: Any, **run: Any) -> Dict[str, Contender]:
    return {name: trainer("hvd_tf", layout, is_grouped=x, **run) for name, x in LOOKUPS.items()}


def _links(options: Any) -> Rows:
    hosts, settings = one_rank_each(4), options.setting or SETTINGS
    contenders = _ours(hosts, rows=FEWER_ROWS)
    for name in settings:
        contenders[name] = trainer("horovod.tensorflow", hosts, _horovod(name), rows=FEWER_ROWS)
    steps = _steps(on_link(contenders, FAST), options)
    best = min(settings, key=steps.__getitem__)
    return [
        [f"A step on 4 hosts, {x}; Horovod, {best}", steps[x], steps[best], steps[best] / steps[x]]
        for x in LOOKUPS
    ]


def _bytes(options: Any) -> Rows:
    env = dict(ONE_THREAD, OMPI_MCA_mpi_yield_when_idle="1")
    run = dict(measures="bytes", rows=FEWER_ROWS)
    few, many = (
        hold({"": trainer("hvd_tf", one_rank_each(hosts), env, **run)}, 0)[""]["most"] / 1e6
        for hosts in (4, 16)
    )
    return [["Most MB to a rank in a step, of 16; of 4", many, few, many / few]]


def _rows(options: Any) -> Rows:
    contenders = {str(x): trainer("hvd_tf", 2, rows=x) for x in (clicks.ROWS, FEWER_ROWS)}
    large, small = _steps(contenders, options).values()
    return [["A step at 2 ranks; with a tenth of the rows", large, small, large / small]]


def _round_trips(options: Any) -> Rows:
    run = dict(rows=1000, batch=8)
    contenders = {**_ours("1+1", **run), "one": trainer("hvd_tf", "1+1", tables=1, **run)}
    steps = _steps(on_link(contenders, Link(10e9, 0.02)), options)
    return [
        [f"A step on a long link, {x}; one table", steps[x], steps["one"], steps[x] / steps["one"]]
        for x in LOOKUPS
    ]


WORKS = dict(memory=_memory, link=_links, bytes=_bytes, rows=_rows, trips=_round_trips)


def tables(options: Any) -> None:
    rows = [row for name in options.cases or WORKS for row in WORKS[name](options)]
    print_table("Sharded tables", HEADER, rows)


def addons(options: Any) -> None:
    program, rows = "table_keras_steps.py", []
    contenders = {"hvd_tf": Contender(program, ["hvd_tf"])}
    for kind in "addons", "merged":
        for name in options.setting or ["defaults", "cycle 0"]:
            contenders[f"{kind}, {name}"] = Contender(program, [kind], env=_horovod(name))
    steps = _steps(contenders, options)
    for kind in "addons", "merged":
        best = min((name for name in steps if name.startswith(kind)), key=steps.__getitem__)
        rows.append([best, steps["hvd_tf"], steps[best], steps[best] / steps["hvd_tf"]])
    print_table("Against HvdAllToAllEmbedding", HEADER, rows)
