"""Finds the line of the user's program that asks for a collective, for stall reports."""

import os
import sys
from pathlib import Path
from typing import Any, Tuple

OUR_FOLDER = str(Path(__file__).parents[2]) + os.sep


def first_frame_outside(folders: Tuple[str, ...]) -> Any:
    frame: Any = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(folders):
        frame = frame.f_back
    return frame


def here(folders: Tuple[str, ...] = (OUR_FOLDER,)) -> str:
    frame = first_frame_outside(folders)
    return f"{frame.f_code.co_filename.rpartition(os.sep)[2]}:{frame.f_lineno}"
