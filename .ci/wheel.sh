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
