"""A long run of random faults. Usage: chaos.py FAULTS [SEED [RECIPE]]

With a recipe of programs/restart_recipes.py, the job has --max-restarts and is not elastic.
"""

import sys
import tempfile
from pathlib import Path

from harness import elastic, restarts

if __name__ == "__main__":
    faults, seed = map(int, [*sys.argv[1:3], 0][:2])
    recipe = sys.argv[3:]
    layouts = [{"localhost": 3}, {"alpha": 2, "beta": 1, **({} if recipe else {"gamma": 1})}]
    for hosts in layouts:
        with tempfile.TemporaryDirectory() as folder:
            chaos = restarts.chaos if recipe else elastic.chaos
            counts, steps = chaos(Path(folder), hosts, faults // 2, seed, *recipe)
        print(f"{hosts}: {counts}; the weights are NumPy's after {steps} steps", flush=True)
