"""A long run of random faults on an elastic job. Usage: chaos.py FAULTS [SEED]"""

import sys
import tempfile
from pathlib import Path

from harness import elastic

if __name__ == "__main__":
    faults, seed = map(int, [*sys.argv[1:], 0][:2])
    for hosts in {"localhost": 3}, {"alpha": 2, "beta": 1, "gamma": 1}:
        with tempfile.TemporaryDirectory() as folder:
            counts, steps = elastic.chaos(Path(folder), hosts, faults // 2, seed)
        print(f"{hosts}: {counts}; the weights are NumPy's after {steps} steps", flush=True)
