#!/usr/bin/env bash
# Installs this checkout into .venv, unless that is up to date: setup.sh [EXTRA...]
#
#   PYTHON        the interpreter, 3.11 or newer (default: python3)
#   JAX_VERSION   an exact version of jax (default: the newest for that Python)
#   TOKENIZERS_VERSION  the same for tokenizers
#   GLM_JAX_CUDA  ON compiles the CUDA kernels too (default: OFF)
#   GLM_JAX_VENV  another folder than .venv
set -euo pipefail
cd "$(dirname "$0")/.."
venv=${GLM_JAX_VENV:-.venv}
python=${PYTHON:-python3}
export GLM_JAX_CUDA=${GLM_JAX_CUDA:-OFF}

fail() { echo "setup: $*" >&2 && exit 1; }

if [[ ! -x $venv/bin/pip ]]; then
  "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' ||
    fail "glm-jax needs Python 3.11 or newer; name one with PYTHON=..."
  "$python" -m venv "$venv" >&2 || fail "install Python's venv module (Debian: python3-venv)"
elif [[ -n ${PYTHON:-} && $("$python" -V) != $("$venv/bin/python" -V) ]]; then
  fail "$venv holds $("$venv/bin/python" -V); delete it, or name another with GLM_JAX_VENV=..."
fi

# Python sources are used in place. Only these make an installation stale.
build=$({
  echo "$PWD $GLM_JAX_CUDA ${GLM_JAX_CUDA_ARCHITECTURES:-} ${JAX_VERSION:-} ${TOKENIZERS_VERSION:-}"
  find pyproject.toml build_backend.py CMakeLists.txt custom_calls -type f | sort | xargs cat
} | cksum)
wanted=$(printf '%s\n' "$build" "$@")
[[ -f $venv/installed ]] && ! grep -qvxFf "$venv/installed" <<<"$wanted" && exit 0

command -v "${CXX:-c++}" >/dev/null || fail "install a C++ compiler (Debian: g++ python3-dev)"
echo "Installing glm-jax into $venv. This takes a few minutes, once." >&2
extras=$(IFS=, && echo "${*:+[$*]}")
rm -f "$venv/installed"
"$venv/bin/pip" install --quiet --no-compile --editable ".$extras" \
  ${JAX_VERSION:+"jax==$JAX_VERSION"} \
  ${TOKENIZERS_VERSION:+"tokenizers==$TOKENIZERS_VERSION"} >&2
# Bytecode for all of every dependency takes minutes. This makes it for the parts that are used.
PYTHONDONTWRITEBYTECODE= "$venv/bin/python" -c '
import glm_jax._src.cli.main, glm_jax._src.runner.runner, glm_jax._src.server.run'
echo "$wanted" >"$venv/installed"
