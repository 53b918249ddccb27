"""What becomes of the flags of `vllm serve`. The manual shows this table."""

import argparse
import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal

from glm_jax._src.cli.parser import Parser, json_object
from glm_jax._src.core.errors import ConfigError
from glm_jax._src.core.json_file import read_json_object


@dataclasses.dataclass(frozen=True)
class Rule:
    """An accepted flag is logged and changes nothing. The first rule that fits applies.

    A flag is followed by the values that the rule is for: `a|b`, a word in capitals for any
    value, or nothing for a switch.
    """

    verdict: Literal["works", "accepted", "refused"]
    flags: str
    text: str
    # For one of our own flags: the value of ours that vLLM's stands for.
    means: str | None = None

    def uses(self) -> list[tuple[str, str]]:
        """Each flag, and its values."""
        return [
            (flag, values) for flag, _, values in (u.partition(" ") for u in self.flags.split(", "))
        ]


RULES = [
    Rule("works", "--model MODEL", "The same as MODEL"),
    Rule("works", "--config FILE", "YAML with flags as keys. The command line wins"),
    Rule("works", "--served-model-name NAMES", "Each is served. Replies carry the first"),
    Rule("works", "--api-key KEYS", "Any of them lets a request in"),
    Rule("works", "--speculative-config JSON", "Takes method mtp and num_speculative_tokens"),
    Rule("works", "--max-model-len auto|-1", "The model's limit, or what the cache holds"),
    Rule(
        "works",
        "--max-model-len SIZE, --max-num-batched-tokens SIZE",
        "128k is 128,000, and 128K is 131,072",
    ),
    Rule("works", "--kv-cache-dtype fp8_e4m3", "The same as fp8", means="fp8"),
    Rule("works", "--dtype float", "The same as float32", means="float32"),
    Rule("works", "--revision NAME, --download-dir DIR", "For a Hugging Face id"),
    Rule("works", "--chat-template FILE", "In place of the checkpoint's"),
    Rule(
        "works",
        "--chat-template-content-format auto|openai|string",
        "string puts a line break between a message's text parts",
    ),
    Rule("works", "--default-chat-template-kwargs JSON", "A request's own values win"),
    Rule(
        "works",
        "--override-generation-config JSON",
        "Sampling defaults. max_new_tokens caps every reply",
    ),
    Rule("works", "--seed N", "Seeds the requests that bring no seed"),
    Rule(
        "works",
        "--ssl-certfile FILE, --ssl-keyfile FILE, --ssl-ca-certs FILE, --ssl-cert-reqs N",
        "TLS",
    ),
    Rule(
        "works",
        "--allowed-origins LIST, --allowed-methods LIST, --allowed-headers LIST, "
        "--allow-credentials",
        "CORS. A list is JSON or words",
    ),
    Rule("works", "--root-path PATH", "Routes answer with the prefix and without"),
    Rule(
        "works",
        "--disable-uvicorn-access-log, --disable-access-log-for-endpoints PATHS",
        "Fewer access lines",
    ),
    Rule(
        "accepted",
        "--reasoning-parser glm45|glm47, --tool-call-parser glm45|glm47, --enable-auto-tool-choice",
        "GLM's reasoning and tool calls are always parsed",
    ),
    Rule(
        "accepted",
        "--enable-expert-parallel, -ep",
        "Tensor parallelism splits the experts, to the same output",
    ),
    Rule("accepted", "--data-parallel-size 1, -dp 1", "A server is one replica"),
    Rule("accepted", "--trust-remote-code", "No code from a checkpoint is run"),
    Rule("accepted", "--dtype auto", "The model runs in bfloat16", means="bfloat16"),
    Rule(
        "accepted",
        "--load-format safetensors|fastsafetensors|runai_streamer",
        "Safetensors files are read directly",
        means="auto",
    ),
    Rule(
        "accepted",
        "--quantization METHOD, -q METHOD",
        "The checkpoint's own format is used. Another method is refused",
    ),
    Rule(
        "accepted",
        "--generation-config auto, --tokenizer-mode auto",
        "The checkpoint's own files are used",
    ),
    Rule("accepted", "--block-size N", "A page always holds 64 tokens"),
    Rule(
        "accepted",
        "--enable-chunked-prefill, --no-enable-chunked-prefill",
        "Long prompts always run in chunks",
    ),
    Rule(
        "accepted",
        "--async-scheduling, --no-async-scheduling",
        "A step always launches before the last is read",
    ),
    Rule("accepted", "--enforce-eager, --compilation-config JSON", "XLA always compiles each step"),
    Rule(
        "accepted",
        "--enable-prompt-tokens-details, --enable-request-id-headers, "
        "--enable-server-load-tracking, --enable-tokenizer-info-endpoint",
        "Always on",
    ),
    Rule(
        "accepted",
        "--enable-log-requests, --no-enable-log-requests, --disable-log-requests, "
        "--disable-log-stats, --uvicorn-log-level LEVEL",
        "Prompts are never logged, and GLM_JAX_LOG_LEVEL sets the level",
    ),
    Rule("refused", "--reasoning-parser OTHER", "Replies are parsed as GLM's: use glm45"),
    Rule("refused", "--tool-call-parser OTHER", "Replies are parsed as GLM's: use glm47"),
    Rule(
        "refused",
        "--data-parallel-size OTHER, -dp OTHER",
        "Start a server for each replica, behind a load balancer",
    ),
    Rule("refused", "--dtype half|float16", "Use bfloat16"),
    Rule("refused", "--kv-cache-dtype fp8_e5m2|fp8_ds_mla|nvfp4", "Use fp8 or bfloat16"),
    Rule("refused", "--distributed-executor-backend ray", "Use mp, and --nnodes for several hosts"),
    Rule("refused", "--generation-config OTHER", "Use --override-generation-config"),
    Rule(
        "refused",
        "--tokenizer NAME, --tokenizer-mode OTHER, --hf-overrides JSON",
        "Use a copy of the checkpoint's folder with those files changed",
    ),
    Rule("refused", "--enable-lora", "Merge the adapter into a checkpoint"),
    Rule(
        "refused",
        "--kv-transfer-config JSON",
        "Use --kv-offloading-size for a host cache. Prefill and decode share a server",
    ),
]


def add_flags(parser: Parser, group: argparse._ArgumentGroup) -> None:
    """Adds what `parser` lacks of the table. The parsed `notes` are the lines to log."""
    group.add_argument("--model", dest="model_flag", metavar="MODEL", help="the same as MODEL")
    group.add_argument("--config", dest="config_file", metavar="FILE", help="YAML of flags")
    group.add_argument(
        "--speculative-config",
        action=_SpeculativeConfig,
        type=json_object,
        metavar="JSON",
        help='such as {"method": "mtp", "num_speculative_tokens": 3}',
    )
    notes: dict[str, str] = {}
    by_flag: dict[str, list[tuple[str, Rule]]] = {}
    for rule in RULES:
        for flag, values in rule.uses():
            by_flag.setdefault(flag, []).append((values, rule))
    for flag, rules in by_flag.items():
        action, values = parser.action_of(flag), rules[0][0]
        if action is None:
            action = group.add_argument(
                flag,
                action=_Foreign,
                nargs=None if values else 0,
                metavar="JSON" if values == "JSON" else None,
                dest="quantization" if flag == "-q" else None,
                help=argparse.SUPPRESS,
            )
        if (
            action.type is not json_object
            and action.nargs != "+"
            and (values or isinstance(action, _Foreign))
        ):
            action.type = _judge(flag, rules, action.type or str, notes)

    def finish(arguments: argparse.Namespace) -> None:
        arguments.notes = list(notes.values())
        notes.clear()

    parser.finishers.append(finish)


def check_quantization(method: str | None, folder: Path) -> None:
    """vLLM would quantize the weights as it loads them, or refuse."""
    if method is None:
        return
    section = read_json_object(folder / "config.json").get("quantization_config") or {}
    is_modelopt = "quant_algo" in section or (folder / "hf_quant_config.json").exists()
    stored = section.get("quant_method") or ("modelopt" if is_modelopt else "not quantized")
    if method.partition("_")[0] != str(stored).partition("_")[0]:
        raise ConfigError(
            f"--quantization {method} does not fit the checkpoint, which is {stored}. Leave the "
            "flag out, or serve a checkpoint in that format"
        )


def markdown_table() -> str:
    rows = ["| Flag | Result | |", "|---|---|---|"]
    for rule in RULES:
        flags = ", ".join(f"`{use}`" for use in rule.flags.split(", ")).replace("|", "\\|")
        rows.append(f"| {flags} | {rule.verdict} | {rule.text}. |")
    return "\n".join(rows)


def _judge(
    flag: str, rules: Sequence[tuple[str, Rule]], convert: Any, notes: dict[str, str]
) -> Callable[[str], Any]:
    """An argparse `type` that applies the flag's rules before its own conversion."""

    def judge(value: str) -> Any:
        rule = next((r for v, r in rules if not v or v.isupper() or value in v.split("|")), None)
        if rule is not None and rule.verdict == "refused":
            raise argparse.ArgumentTypeError(f"{value or 'it'} is not supported. {rule.text}")
        if rule is not None and rule.verdict == "accepted":
            notes[flag] = f"{flag} {value}".strip() + f" changes nothing. {rule.text}."
        return convert((rule and rule.means) or value)

    judge.__name__ = convert.__name__  # argparse names a bad value's type by it
    return judge


class _Foreign(argparse.Action):
    """A flag that only vLLM has."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option: Any = None) -> None:
        if self.nargs == 0:
            try:
                values = self.type("")  # type: ignore[misc,operator]
            except argparse.ArgumentTypeError as error:
                raise argparse.ArgumentError(self, str(error)) from None
        setattr(namespace, self.dest, values)


class _SpeculativeConfig(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, option: Any = None) -> None:
        for key, value in values.items():
            if key == "num_speculative_tokens" and str(value).isdecimal():
                namespace.num_speculative_tokens = int(value)
            elif key != "method" or value not in ("mtp", "deepseek_mtp", "glm4_moe_mtp"):
                raise argparse.ArgumentError(
                    self,
                    f"{key} {value!r} is not supported. Drafts come from the checkpoint's own MTP "
                    'layer: use {"method": "mtp", "num_speculative_tokens": 3}',
                )
