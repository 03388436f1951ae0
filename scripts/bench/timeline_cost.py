"""Times the training step with the timeline off and on, in turns, under mpirun.

Within one launch, since launches differ by more than the timeline costs.
"""

import statistics
import tempfile
from typing import Dict, List

import cases
import graph_steps
import tensorflow.compat.v1 as tf

import hvd_tf as hvd

TURNS = 12


def main() -> None:
    hvd.init()
    case = graph_steps.Case(hvd, "SGD")
    step, check = case.build()
    times: Dict[str, List[float]] = {"off": [], "on": []}
    with tf.Session(config=graph_steps.config()) as session, tempfile.NamedTemporaryFile() as trace:
        session.run(case.initializers, case.feeds)
        for state in ["off", "on", "on", "off"] * (TURNS // 2):
            hvd.start_timeline(trace.name) if state == "on" else hvd.stop_timeline()
            times[state].append(cases.median_ms(lambda: session.run(step), graph_steps.comm))
        cases.require(check(session), case.name)
    cases.publish({state: statistics.median(each) for state, each in times.items()}, hvd.rank())


if __name__ == "__main__":
    main()
