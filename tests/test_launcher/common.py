"""What the launcher's tests share."""

import re
import sys

from harness.launch import Hvdrun

PYTHON = [sys.executable, "-c"]
PLACE = "import hvd_tf as h, socket; h.init()\n"
PLACE += "print(h.rank(), socket.gethostname(), h.allgather_object(1))"


def hvdrun(*arguments, layout=1, **options):
    with Hvdrun(layout, arguments, **options) as job:
        return job.wait(60), job.output


def lines_of(rank, text, stream="stdout"):
    return re.findall(rf"^\[{rank}\]<{stream}>:(.*)$", text, re.M)
