#!/bin/sh
# Installs a wheel with no constraints, as a new user would, and runs some tests against it.
#
#   tests/newest.sh WHEEL FOLDER TEST...   FOLDER holds the environment, and is upgraded each time.
set -eu
wheel=$1
python=$2/bin/python
[ -x "$python" ] || python3 -m venv "$2"
shift 2
unset PYTHONPATH

install() { "$python" -m pip install --quiet --disable-pip-version-check --no-compile "$@"; }

install --upgrade --upgrade-strategy eager "$wheel"
install --force-reinstall --no-deps "$wheel" # Its version may be the same as the last time.
# The tests' own tools must not bring older versions of these two.
chosen=$("$python" -m pip freeze | grep -E '^(torch|transformers)==')
echo "Testing with" $chosen
install --upgrade $chosen compressed-tensors diffusers pytest
OMP_WAIT_POLICY=passive "$python" -m pytest -p no:cacheprovider "$@"
