#!/usr/bin/env bash
# Runs `glm-jax ARGS...` from this checkout, and installs it into .venv first if need be.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
"$root/scripts/setup.sh"
exec "$(cd "$root" && cd "${GLM_JAX_VENV:-.venv}" && pwd)/bin/glm-jax" "$@"
