#!/usr/bin/env bash
# Scores a running server on 5-shot GSM8K, at concurrency 32. Needs `pip install "lm_eval[api]"`.
#
#   scripts/eval_gsm8k.sh [completions|chat] [flags of lm_eval]
#
# URL is the server (http://127.0.0.1:8000) and OPENAI_API_KEY its key. TASK=sums asks generated
# sums instead, which the demo model can answer and which need no download.
set -euo pipefail

url=${URL:-http://127.0.0.1:8000}
key=${OPENAI_API_KEY:-}
mode=completions
if [[ $# -gt 0 && $1 != -* ]]; then
  mode=$1
  shift
fi

# Prints the room for a chat reply, then the model's name.
describe='
import json, sys
listing = sys.stdin.read() or sys.exit("No model list. Is the server up, and the key right?")
model = json.loads(listing)["data"][0]
if model.get("synthetic_acceptance_length"):
    sys.exit("The server runs with --synthetic-acceptance-length, so its text is wrong.")
print(min(16384, (model.get("max_model_len") or 8192) // 2), model["id"])'
served=$(curl -sSf -H "Authorization: Bearer $key" "$url/v1/models" | python3 -c "$describe")
read -r max_tokens model <<<"$served"

case $mode in
  completions)
    client=local-completions
    settings="base_url=$url/v1/completions${key:+,auth_token=$key}"
    ;;
  chat)
    client=local-chat-completions
    settings="base_url=$url/v1/chat/completions"
    # Reasoning needs far more room than lm_eval's default of 256 tokens.
    set -- --apply_chat_template --fewshot_as_multiturn --gen_kwargs "max_tokens=$max_tokens" "$@"
    ;;
  *)
    echo "The mode must be 'completions' or 'chat', not '$mode'." >&2
    exit 2
    ;;
esac

exec lm_eval --model "$client" \
  --model_args "model=$model,$settings,num_concurrent=32,timeout=1800" \
  --include_path "$(dirname "$0")/serving/sums_task" \
  --tasks "${TASK:-gsm8k}" \
  --num_fewshot 5 \
  "$@"
