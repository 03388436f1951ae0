"""The releases that are checked, and what installs each of them."""

from typing import NamedTuple, Optional, Tuple


class Release(NamedTuple):
    name: str
    python: str
    requirements: Tuple[str, ...]
    keras: Optional[str] = None  # the module that the Keras cases import; None for PyTorch
    conda: Tuple[str, ...] = ()  # a smaller build of the same release, on conda-forge

    @property
    def framework(self):
        return "tensorflow" if self.keras else "torch"


# These need NumPy 1, on which the newest Keras cannot save a model. They get one of their own time.
_KERAS_FOR_NUMPY_1 = {(2, 16): "keras==3.4.*", (2, 17): "keras==3.6.*"}


def _tensorflow(major, minor):
    version = (major, minor)
    package = "tensorflow-cpu" if version >= (2, 1) else "tensorflow"
    requirements = [f"{package}=={major}.{minor}.*"]
    if version < (2, 9):  # these allow a protobuf that cannot read their generated code
        requirements.append("protobuf<3.21")
    if version == (2, 11):  # this one a NumPy that it was not built for
        requirements.append("numpy<2")
    if version == (2, 20):  # and this one a protobuf with which it cannot write graph.pbtxt
        requirements.append("protobuf<7")
    if version in _KERAS_FOR_NUMPY_1:
        requirements.append(_KERAS_FOR_NUMPY_1[version])
    python = "3.7" if version < (2, 11) else "3.10" if version == (2, 11) else "3.11"
    return Release(f"tf{major}.{minor}", python, tuple(requirements), "tensorflow.keras")


def _with_keras(name, base, requirement, module):
    return Release(name, base.python, (*base.requirements, requirement), module)


_CONDA_BUILDS = {
    **dict.fromkeys([4, 5, 6, 7, 8, 9, 10, 13], ("3.11", "generic")),
    12: ("3.11", "mkl"),
    14: ("3.13", "mkl"),
}


def _torch(minor):
    """PyPI's builds each bring 3 GB of CUDA libraries, so conda-forge's CPU builds come first."""
    python, build = _CONDA_BUILDS.get(minor, (None, None))
    conda = (f"python={python}", f"pytorch=2.{minor}.*=cpu_{build}*") if build else ()
    return Release(f"torch2.{minor}", "3.11", (f"torch==2.{minor}.*",), conda=conda)


RELEASES = {
    release.name: release
    for release in [
        _tensorflow(1, 15),
        _with_keras("keras2.2", _tensorflow(1, 15), "keras==2.2.4", "keras"),
        _with_keras("keras2.3", _tensorflow(1, 15), "keras==2.3.1", "keras"),
        *(_tensorflow(2, minor) for minor in range(23)),
        _with_keras("tf_keras", _tensorflow(2, 22), "tf_keras==2.22.*", "tf_keras"),
        *(_torch(minor) for minor in range(4, 17)),
    ]
}
