"""A new worker's broadcasts of variables before ``hvd.elastic.run``, which its first sync makes up.

The other workers ran theirs long ago, and wait in that sync. Keys are the framework's choice.
"""

from typing import Dict, Hashable, Iterable

from hvd_tf._core.bootstrap import progress

_names: Dict[Hashable, str] = {}  # of what has not had the others' values yet


def is_wanted() -> bool:
    """Whether the next broadcast must call ``skips``."""
    return progress.is_setting_up_alone() or bool(_names)


def skips(names: Dict[Hashable, str]) -> bool:
    """Whether to leave out a broadcast of these."""
    if progress.is_setting_up_alone():
        _names.update(names)
        return True
    note_synced(names)
    return False


def note_synced(keys: Iterable[Hashable]) -> None:
    for key in keys:
        _names.pop(key, None)


def require_none_left() -> None:
    if _names:
        raise RuntimeError(
            f"The script broadcasts {min(_names.values())} before hvd.elastic.run, but the state "
            "does not hold it. A new worker can get its value only from the state, so add it there."
        )
