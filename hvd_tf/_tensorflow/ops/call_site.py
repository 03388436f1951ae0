"""The line of the user's program that is building an op, for stall reports."""

import os

from hvd_tf._core.binding import call_site
from hvd_tf._tensorflow import compat

_NOT_THE_USERS = (
    call_site.OUR_FOLDER,
    compat.PACKAGE_FOLDER,
    os.path.join(os.path.dirname(compat.PACKAGE_FOLDER), "tensorflow_estimator"),
    os.path.join(os.path.dirname(compat.PACKAGE_FOLDER), "keras"),
    os.path.join(os.path.dirname(compat.PACKAGE_FOLDER), "tf_keras"),
)


def here() -> str:
    frame = call_site.first_frame_outside(_NOT_THE_USERS)
    file, line = frame.f_code.co_filename, frame.f_lineno
    if "ag__" in frame.f_code.co_freevars or "ag__" in frame.f_globals:  # rewritten by AutoGraph
        stack = [
            place for place in compat.mapped_stack() if not place[0].startswith(_NOT_THE_USERS)
        ]
        file, line = stack[-1] if stack else (file, line)
    # Saved graphs hold this text, so it leaves out the folders.
    return f"{os.path.basename(file)}:{line}"
