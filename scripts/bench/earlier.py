"""An earlier commit as one more contender, so that no loss of speed goes unseen."""

import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import Dict

from contest import SEARCH_PATH, Contender, Figures, print_table
from harness.launch import ROOT
from series import Series


def checkout(commit: str) -> Path:
    """Unpacks the commit under build/, and compiles its engine once for each Python."""
    command = ["git", "rev-parse", "--verify", "--quiet", f"{commit}^{{commit}}"]
    name = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout.strip()
    if not name:
        sys.exit(f"--commit: this repository has no commit {commit!r}.")
    folder = ROOT / "build" / "commits" / name
    if not (folder / "hvd_tf" / f"_libengine{sysconfig.get_config_var('EXT_SUFFIX')}").exists():
        folder.mkdir(parents=True, exist_ok=True)
        archive = subprocess.check_output(["git", "archive", name], cwd=ROOT)
        subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
        command = [sys.executable, "setup.py", "--quiet", "build_ext", "--inplace"]
        subprocess.run(command, cwd=folder, stdout=sys.stderr, check=True)
    return folder


def at(commit: str, contender: Contender) -> Contender:
    """Today's program on that commit's package, which may lack what the entry point names."""
    path = f"{checkout(commit)}:{SEARCH_PATH}"
    env = {**contender.env, "PYTHONPATH": path, "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
    return contender._replace(env=env)


def compare(commit: str, now: Figures, then: Dict[str, float]) -> None:
    timed = [name for name in now if isinstance(then.get(name), Series)]
    rows = [[name, now[name], then[name], then[name] / now[name]] for name in timed]
    print_table(f"Against commit {commit}", ["Case", "Now", "Then", "Times as fast"], rows)
