# Sourced by the other scripts: makes and reuses virtual environments.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
environments=${HVD_TF_ENVS:-$root/.venv}

# Modules compile at their first import, since the tests need few of those that pip would compile.
unset PYTHONDONTWRITEBYTECODE

# Each environment, and several tests, build the same engine. Debian's ccache has its links here.
export PATH=/usr/lib/ccache:$PATH

# Prints the path of a Python of the given version.
find_python() {
  local candidate
  for candidate in "python$1" "${PYENV_ROOT:-$HOME/.pyenv}/versions/$1".*/bin/python; do
    if "$candidate" -c '' 2>/dev/null; then
      command -v "$candidate"
      return
    fi
  done
  echo "This needs Python $1, as python$1 on PATH or under pyenv." >&2
  return 1
}

# activate NAME PYTHON_VERSION
activate() {
  local python
  environment=$environments/$1
  if [ ! -x "$environment/bin/pip" ]; then
    python=$(find_python "$2")
    "$python" -m venv "$environment"
    "$environment/bin/pip" install --quiet --upgrade pip wheel
  fi
  export PATH=$environment/bin:$PATH
}

# On Python 3.7, mpi4py builds from source; without optimization, that takes minutes less.
need_open_mpi() {
  if ! command -v ompi_info >/dev/null; then
    echo "This needs Open MPI: apt install openmpi-bin libopenmpi-dev" >&2
    return 1
  fi
  CFLAGS=-O0 pip install --quiet mpi4py
}

# Installs this checkout, with the given extras and further requirements, unless that is done.
# Both the environment and the checkout hold a stamp, since either can be replaced alone.
install_checkout() {
  local stamp here=$root/build/installed-${environment##*/} there=$environment/installed
  stamp=$(find "$root"/{setup.py,pyproject.toml,hvd_tf/_engine} -type f -print0 | sort -z |
    xargs -0 sha256sum | sha256sum)$*
  if [ "$(cat "$here" "$there" 2>/dev/null)" != "$stamp$stamp" ]; then
    echo "Installing hvd_tf[$1] into $environment ..." >&2
    pip install --quiet --no-compile --editable "$root${1:+[$1]}" "${@:2}"
    mkdir -p "$root/build"
    printf %s "$stamp" | tee "$here" >"$there"
  fi
}

# Activates one of the environments that the tests and benchmarks use.
prepare() {
  case $1 in
    latest)
      activate latest 3
      install_checkout tensorflow,mpich,test ray tf_keras
      ;;
    tf2.15)
      activate tf2.15 3.11
      need_open_mpi
      install_checkout test 'tensorflow==2.15.*'
      ;;
    tf1.15)
      activate tf1.15 3.7
      need_open_mpi
      install_checkout tensorflow,test tensorpack==0.11 keras==2.2.4
      ;;
    torch)
      activate torch 3.11
      install_checkout lightning,spark,test torch==2.13.0 'ray[client]' pytorch-ignite \
        transformers accelerate expecttest
      ;;
    openmpi5)
      activate openmpi5 3
      install_checkout '' 'openmpi==5.*' pytest psutil
      ;;
    versions) # only runs the check, which makes an environment for each release
      activate versions 3
      [ -x "$environment/bin/uv" ] || pip install --quiet --no-compile pytest psutil uv 'setuptools>=61'
      ;;
    bench)
      activate bench 3.7
      need_open_mpi
      install_checkout tensorflow psutil matplotlib
      HOROVOD_WITH_TENSORFLOW=1 HOROVOD_WITHOUT_GLOO=1 \
        pip install --quiet --no-build-isolation horovod==0.28.1
      ;;
    addons)
      activate addons 3.11
      need_open_mpi
      install_checkout '' psutil 'tensorflow==2.15.*' tensorflow-recommenders-addons==0.7.2
      HOROVOD_WITH_TENSORFLOW=1 HOROVOD_WITHOUT_GLOO=1 \
        pip install --quiet --no-build-isolation horovod==0.28.1
      ;;
  esac
}
