# shellcheck shell=bash
# The scripts that build or install the wheel source this file. It moves to a temporary folder, so
# that Python cannot import the checkout, and installs uv there.
root=$(cd "$(dirname "$0")/.." && pwd)
python=$("${PYTHON:-python3}" -c 'import sys; print(sys.executable)')
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work" || exit
unset PYTHONPATH PYTHONDONTWRITEBYTECODE VIRTUAL_ENV
export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 PIP_DISABLE_PIP_VERSION_CHECK=1

"$python" -m venv tools
tools/bin/pip install --quiet uv
uv() { "$work/tools/bin/uv" --quiet "$@"; }

# Python 3.11 has a wheel of its own. All later versions share one, through the stable ABI.
abi=$("$python" -c 'import sys; print("cp311" if sys.version_info < (3, 12) else "abi3")')

# Prints the path of the wheel that .ci/build-wheel has made for this Python.
find_wheel() {
  compgen -G "$root/wheelhouse/mpijax-*-$abi-manylinux*.whl" ||
    { echo "wheelhouse/ has no $abi wheel; run 'make wheel' with this Python" >&2; return 1; }
}

system=/usr/lib/$(uname -m)-linux-gnu

# use_launcher ENV LAUNCHER PACKAGE makes one of Debian's launchers the environment's mpiexec.
use_launcher() {
  [ -x "/usr/bin/$2" ] || { echo "/usr/bin/$2 is missing; install Debian's $3" >&2 && return 1; }
  printf '#!/bin/sh\nexec /usr/bin/%s "$@"\n' "$2" >"$1/bin/mpiexec"
  chmod +x "$1/bin/mpiexec"
}

# Selects the launcher and the library of Debian's Open MPI for an environment. Both are named in
# full, because the system's mpiexec and libmpi.so can belong to different MPIs if MPICH is installed.
use_debian_openmpi() {
  use_launcher "$1" mpiexec.openmpi openmpi-bin
  export MPI4PY_LIBMPI=$system/libmpi.so.40
}
