"""How each client is set up and started, and what the scripted model says to it."""

import dataclasses
import json
import re
from collections.abc import Callable
from pathlib import Path

from agent_checks.scripted_model import CONTEXT, KEY, MODEL

NOTE = "note.txt"
QUESTION = f"Which word does {NOTE} hold?"
_WORD = re.compile(r"word[0-9a-f]{12}")


@dataclasses.dataclass(frozen=True)
class Client:
    command: list[str]
    respond: Callable[[str], str]
    environment: dict[str, str]
    # By their path in the client's home, which is also its working folder.
    files: dict[str, str] = dataclasses.field(default_factory=dict)


def _call(tool: str, **arguments: object) -> str:
    pairs = (f"<arg_key>{k}</arg_key><arg_value>{v}</arg_value>" for k, v in arguments.items())
    return f"<tool_call>{tool}{''.join(pairs)}</tool_call>"


def _found_word(prompt: str) -> str:
    """In capitals, so that a client which only echoes the file does not pass."""
    return found[0].upper() if (found := _WORD.search(prompt)) else "nothing"


def _reads_with(call: str) -> Callable[[str], str]:
    def respond(prompt: str) -> str:
        if "<tools>" not in prompt:
            return "They want a title.</think>A note"
        if "<|observation|>" not in prompt:
            return f"The file will say.</think>I will read it.{call}"
        return f"There it is.</think>It holds {_found_word(prompt)}."

    return respond


def claude_code(programs: Path, url: str, home: Path) -> Client:
    switches = "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC DISABLE_TELEMETRY DISABLE_AUTOUPDATER"
    return Client(
        [str(programs / "claude"), "-p", QUESTION, "--allowedTools", "Read", "--max-turns", "4"],
        _reads_with(_call("Read", file_path=home / NOTE)),
        {
            "ANTHROPIC_BASE_URL": url,
            "ANTHROPIC_API_KEY": KEY,
            "ANTHROPIC_MODEL": MODEL,
            **{f"ANTHROPIC_DEFAULT_{size}_MODEL": MODEL for size in ("HAIKU", "SONNET", "OPUS")},
            "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(CONTEXT),
            **dict.fromkeys([*switches.split(), "DISABLE_ERROR_REPORTING"], "1"),
        },
    )


def codex(programs: Path, url: str, home: Path) -> Client:
    config = f"""
        model = "{MODEL}"
        model_provider = "glm-jax"
        model_context_window = {CONTEXT}
        check_for_update_on_startup = false
        analytics.enabled = false
        feedback.enabled = false
        features.plugins = false

        [model_providers.glm-jax]
        name = "glm-jax"
        base_url = "{url}/v1"
        env_key = "GLM_JAX_API_KEY"
        wire_api = "responses"
    """
    return Client(
        [str(programs / "codex"), "exec", "--skip-git-repo-check", "-s", "read-only", QUESTION],
        _reads_with(_call("exec_command", cmd=f"cat {NOTE}")),
        {"GLM_JAX_API_KEY": KEY},
        {".codex/config.toml": config},
    )


def opencode(programs: Path, url: str, home: Path) -> Client:
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{url}/v1", "apiKey": "{env:GLM_JAX_API_KEY}"},
        "models": {MODEL: {"limit": {"context": CONTEXT, "output": 32000}}},
    }
    switches = ("AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD")
    return Client(
        [str(programs / "opencode"), "run", QUESTION],
        _reads_with(_call("read", filePath=home / NOTE)),
        {"GLM_JAX_API_KEY": KEY, **{f"OPENCODE_DISABLE_{name}": "1" for name in switches}},
        {
            "opencode.json": json.dumps(
                {"model": f"glm-jax/{MODEL}", "provider": {"glm-jax": provider}}
            )
        },
    )


def library(name: str, python: Path, url: str) -> Client:
    def respond(prompt: str) -> str:
        if '"name": "read_note"' in prompt and "<|observation|>" not in prompt:
            return f"The file will say.</think>{_call('read_note')}"
        answer = {"word": _found_word(prompt), "letters": 16}
        # A library takes its output either as a call to a tool of its own or as JSON.
        tool = re.search(r'"name": "(final_result|Answer)"', prompt)
        return f"There it is.</think>{_call(tool[1], **answer) if tool else json.dumps(answer)}"

    return Client(
        [str(python), str(Path(__file__).with_name("libraries.py")), name, MODEL],
        respond,
        {
            "OPENAI_BASE_URL": f"{url}/v1",
            "ANTHROPIC_BASE_URL": url,
            "OPENAI_API_KEY": KEY,
            "ANTHROPIC_API_KEY": KEY,
            "OPENAI_AGENTS_DISABLE_TRACING": "1",
        },
    )


AGENTS = {"claude-code": claude_code, "codex": codex, "opencode": opencode}
LIBRARIES = ("pydantic-ai", "langchain", "openai-agents")
