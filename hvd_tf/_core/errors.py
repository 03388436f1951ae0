"""Horovod's exception classes."""


class HorovodInternalError(RuntimeError):
    """A collective outside TensorFlow's ops has failed, as when a rank has left the job.

    Example:
        >>> try:
        ...     hvd.allgather_object(metrics)
        ... except hvd.HorovodInternalError:
        ...     save_checkpoint()
    """


class HostsUpdatedInterrupt(RuntimeError):
    """An elastic job is about to gain or lose workers. ``elastic.run`` catches it.

    Args:
        skip_sync: Kept as an attribute, for Horovod's scripts. Every reset syncs all the same.

    Example:
        >>> raise hvd.elastic.HostsUpdatedInterrupt  # on every rank, to reset without restoring
    """

    def __init__(self, skip_sync: bool = False) -> None:
        self.skip_sync = skip_sync


class HorovodVersionMismatchError(ImportError):
    """Never raised, since one install serves every version of a framework."""

    def __init__(self, name: str, version: str, installed_version: str) -> None:
        super().__init__(f"{name} {version} is installed, but {installed_version} was expected.")
        self.name, self.version, self.installed_version = name, version, installed_version
