#!/usr/bin/env bash
# Serves GLM-5.x on one tray of four GB200: TP4, three drafts, an FP8 cache and host offload.
#
#   scripts/serve.sh [MODEL] [flags of glm-jax serve]
#
# Flags given here come last, so they win.
set -euo pipefail

model=nvidia/GLM-5.2-NVFP4
if [[ $# -gt 0 && $1 != -* ]]; then
  model=$1
  shift
fi

# 32 sequences of 4 tokens are the 128 rows up to which the MoE tail stays fused. The ranks share
# one copy of the host cache, so 128 GiB hold about 2.7 million tokens of GLM-5.2.
exec glm-jax serve "$model" \
  --tensor-parallel-size 4 \
  --num-speculative-tokens 3 \
  --kv-cache-dtype fp8 \
  --kv-offloading-size 128 \
  --max-num-seqs 32 \
  "$@"
