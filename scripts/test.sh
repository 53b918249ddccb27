#!/usr/bin/env bash
# Runs the tests, and installs what they need into .venv first. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh test
# Tests start many interpreters, and each would compile its imports again.
unset PYTHONDONTWRITEBYTECODE
# Tests of one file share their engines, so a file stays with one worker.
exec "${GLM_JAX_VENV:-.venv}/bin/python" -m pytest --numprocesses=auto --maxprocesses=4 \
  --dist=loadfile "$@"
