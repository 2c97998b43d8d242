#!/bin/sh
# Makes a Python 3.9 environment in the folder $1. With a second argument, it is to have torch.
set -eu
case $1 in /*) folder=$1 ;; *) folder=$(pwd)/$1 ;; esac

installed_python() {
    for python in "${PYTHON39:-}" python3.9 "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.9.*/bin/python; do
        if "$python" -c 'import ensurepip, sys; sys.exit(sys.version_info[:2] != (3, 9))' 2>/dev/null; then
            echo "$python"
            return
        fi
    done
}

python=$(installed_python)
if [ -n "${PYTHON39:-}" ] && [ "$python" != "$PYTHON39" ]; then
    echo "PYTHON39 is $PYTHON39, which is no Python 3.9 with venv." >&2
    exit 1
fi
conda=$(command -v micromamba || command -v conda || true)
# PyPI's torch brings several GB of CUDA, and conda-forge has a build without it.
if [ -n "$conda" ] && { [ -z "$python" ] || [ $# -gt 1 ]; }; then
    rm -rf "$folder"
    "$conda" create --quiet --yes --prefix "$folder" --override-channels --channel conda-forge \
        python=3.9 pip ${2:+pytorch-cpu "numpy<2"}
elif [ -n "$python" ]; then
    "$python" -m venv --clear "$folder"
else
    echo "MARO needs Python 3.9. Install it (set PYTHON39 if it is not python3.9 on the PATH)," >&2
    echo "or install micromamba or conda, which can fetch it from conda-forge." >&2
    exit 1
fi
