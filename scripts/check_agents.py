"""Runs real coding agents and agent libraries against the server, with scripted replies.

    npm install --prefix agents @anthropic-ai/claude-code @openai/codex opencode-ai
    python -m venv libraries && libraries/bin/pip install 'pydantic-ai-slim[openai,anthropic]' \\
        langchain-openai langchain-anthropic openai-agents
    python scripts/check_agents.py --tokenizer GLM/tokenizer.json \\
        --template GLM/chat_template.jinja --agents agents --libraries libraries

Each client must read a file through a tool call and print the model's answer. An agent's second
turn must also resend the tokens of its first, and be over 90% cached. A client runs in an empty
environment and a new home folder, with a dummy key and its telemetry off.
"""

import argparse
import itertools
import json
import logging
import operator
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1]))

from agent_checks import clients, scripted_model

from glm_jax._src.tools.bench.report import format_table

MIN_CACHED_SHARE = 0.9
TIME_LIMIT_SECONDS = 600


def run(client: clients.Client, home: Path) -> str | None:
    """What went wrong, if anything did."""
    word = f"word{secrets.token_hex(6)}"
    for name, text in {clients.NOTE: f"{word}\n", **client.files}.items():
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text(text)
    node = Path(shutil.which("node") or os.defpath).parent
    try:
        result = subprocess.run(
            client.command,
            cwd=home,
            env={"HOME": str(home), "PATH": f"{node}:{os.defpath}", **client.environment},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=TIME_LIMIT_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return str(error)
    if result.returncode or word.upper() not in result.stdout:
        output = (result.stdout + result.stderr)[-2000:]
        return f"It exited with {result.returncode} and without the answer:\n{output}"
    return None


def second_turn(model: scripted_model.ScriptedModel) -> tuple[dict[str, Any], str | None]:
    """Its figures, and what is wrong with them."""
    turns = [turn for turn in model.turns if "<tools>" in model.tokenizer.decode(turn.prompt)]
    first, second = turns[:2]
    share = (second.cached_tokens or 0) / len(second.prompt)
    figures = {"second_prompt": len(second.prompt), "cached_share": round(share, 3)}
    generated = first.prompt + first.reply
    same = len([*itertools.takewhile(bool, map(operator.eq, generated, second.prompt))])
    if same < len(generated):
        then, now = (model.tokenizer.decode(ids[same:][:20]) for ids in (generated, second.prompt))
        return figures, f"Its second turn has {now!r} where the first had {then!r}."
    return figures, None if share > MIN_CACHED_SHARE else "Too little of its second turn is cached."


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--tokenizer", type=Path, required=True, help="tokenizer.json, or its .xz")
    parser.add_argument("--template", type=Path, required=True)
    parser.add_argument("--agents", type=Path, help="the prefix of the npm install")
    parser.add_argument("--libraries", type=Path, help="the virtual environment")
    parser.add_argument("--only", nargs="+", choices=[*clients.AGENTS, *clients.LIBRARIES])
    parser.add_argument("--json", type=Path, metavar="FILE")
    args = parser.parse_args()
    names = [
        *(clients.AGENTS if args.agents else ()),
        *(clients.LIBRARIES if args.libraries else ()),
    ]
    if not (names := [name for name in names if name in (args.only or names)]):
        parser.error("nothing to run: give --agents or --libraries")
    logging.basicConfig(level=logging.WARNING)

    rows = []
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch,
        scripted_model.serve(Path(scratch, "model"), args.tokenizer, args.template) as model,
    ):
        for name in names:
            home, figures = Path(scratch, name), {"second_prompt": None, "cached_share": None}
            if name in clients.AGENTS:
                programs = args.agents.absolute() / "node_modules/.bin"
                client = clients.AGENTS[name](programs, model.url, home)
            else:
                client = clients.library(name, args.libraries.absolute() / "bin/python", model.url)
            model.respond, model.turns = client.respond, []
            fault = run(client, home)
            if fault is None and name in clients.AGENTS:
                figures, fault = second_turn(model)
            if fault:
                print(f"{name}: {fault}", file=sys.stderr)
            rows.append({"client": name, "ok": not fault, "requests": len(model.turns), **figures})
    print(format_table(rows))
    if args.json:
        args.json.write_text(json.dumps({"rows": rows}, indent=2) + "\n")
    raise SystemExit(0 if all(row["ok"] for row in rows) else 1)


if __name__ == "__main__":
    main()
