"""The suites for ``ShardedEmbedding``."""

import json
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


def trainer(module: str, layout: Any, env: Any = (), **run: Any) -> Contender:
    return Contender("table_steps.py", [module, json.dumps(run)], layout, dict(env))


def _horovod(setting: str) -> Dict[str, str]:
    return {"HOROVOD_CACHE_CAPACITY": "8192", **HOROVOD[setting]}


def _steps(contenders: Dict[str, Contender], options: Any) -> Dict[str, float]:
    return {name: each["step"] for name, each in hold(contenders, options.rounds).items()}


def _memory(options: Any) -> List[Any]:
    peaks: Any = hold({"": trainer("hvd_tf", 4, measures="memory")}, 0)[""]["peaks"]
    quarter = 2 * 4 * clicks.TABLES * clicks.ROWS * clicks.WIDTH / 4
    return ["Peak MB at 4 ranks; a quarter", max(peaks) / 1e6, quarter / 1e6, max(peaks) / quarter]


def _links(options: Any) -> List[Any]:
    hosts = one_rank_each(4)
    contenders = {"hvd_tf": trainer("hvd_tf", hosts, rows=FEWER_ROWS)}
    for name in options.setting or SETTINGS:
        contenders[name] = trainer("horovod.tensorflow", hosts, _horovod(name), rows=FEWER_ROWS)
    steps = _steps(on_link(contenders, FAST), options)
    own = steps.pop("hvd_tf")
    best = min(steps, key=steps.__getitem__)
    return [f"A step on 4 hosts; Horovod, {best}", own, steps[best], steps[best] / own]


def _bytes(options: Any) -> List[Any]:
    most = []
    for hosts in 4, 16:
        run = dict(measures="bytes", rows=FEWER_ROWS)
        env = dict(ONE_THREAD, OMPI_MCA_mpi_yield_when_idle="1")
        most.append(hold({"": trainer("hvd_tf", one_rank_each(hosts), env, **run)}, 0)[""]["most"])
    return [
        "Most MB to a rank in a step, of 16; of 4",
        most[1] / 1e6,
        most[0] / 1e6,
        most[1] / most[0],
    ]


def _rows(options: Any) -> List[Any]:
    contenders = {str(x): trainer("hvd_tf", 2, rows=x) for x in (clicks.ROWS, FEWER_ROWS)}
    large, small = _steps(contenders, options).values()
    return ["A step at 2 ranks; with a tenth of the rows", large, small, large / small]


def _round_trips(options: Any) -> List[Any]:
    run = dict(rows=1000, batch=8)
    contenders = {str(x): trainer("hvd_tf", "1+1", tables=x, **run) for x in (clicks.TABLES, 1)}
    many, one = _steps(on_link(contenders, Link(10e9, 0.02)), options).values()
    return ["A step of 8 examples, 20 ms each way; with one table", many, one, many / one]


ROWS = dict(memory=_memory, link=_links, bytes=_bytes, rows=_rows, trips=_round_trips)


def tables(options: Any) -> None:
    print_table("Sharded tables", HEADER, [ROWS[name](options) for name in options.cases or ROWS])


def addons(options: Any) -> None:
    program, rows = "table_keras_steps.py", []
    contenders = {"hvd_tf": Contender(program, ["hvd_tf"])}
    for kind in "addons", "merged":
        for name in options.setting or ["defaults", "cycle 0", "cycle 0, one thread"]:
            contenders[f"{kind}, {name}"] = Contender(program, [kind], env=_horovod(name))
    steps = _steps(contenders, options)
    for kind in "addons", "merged":
        best = min((name for name in steps if name.startswith(kind)), key=steps.__getitem__)
        rows.append([best, steps["hvd_tf"], steps[best], steps[best] / steps["hvd_tf"]])
    print_table("Against HvdAllToAllEmbedding", HEADER, rows)
