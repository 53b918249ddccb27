"""With default flags, the demo takes a long prompt at TP4 on CPU within a laptop's memory."""

import json
import random
import resource
import subprocess
import sys

PROMPT_TOKENS = 3000
LIMIT_GIB = 8

prompt = random.Random(0).choices(range(32, 127), k=PROMPT_TOKENS)
command = [sys.argv[1], "generate", "-tp", "4", "--input-file", "-", "--json"]
line = json.dumps({"prompt": prompt, "max_tokens": 4})
reply = json.loads(subprocess.check_output(command, input=line, text=True))
peak_gib = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**20
print(f"{PROMPT_TOKENS} tokens in, {len(reply['token_ids'])} out, at most {peak_gib:.2f} GiB")
sys.exit(not (reply["token_ids"] and 0 < peak_gib < LIMIT_GIB))
