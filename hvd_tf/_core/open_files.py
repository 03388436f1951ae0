"""The limit on open files, whose usual 1,024 is too low to hold a connection to each rank."""

import resource

_SPARE = 1024


def allow(count: int) -> None:
    """Makes room for that many more than usual, if the hard limit lets us. Children inherit it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = min(count + _SPARE, hard)
    if soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
