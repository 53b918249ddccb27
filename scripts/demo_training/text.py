"""The demo's tokenizer and chat template."""

import functools
import json
from random import Random

import jinja2
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

from demo_training import tasks, words
from glm_jax._src.weights.resolve import DEMO_MODEL

TEMPLATE_PATH = DEMO_MODEL / "chat_template.jinja"
STOP_TOKENS = ["<|endoftext|>", "<|user|>", "<|observation|>"]
_SPECIAL_TOKENS = [*STOP_TOKENS, "[gMASK]", "<sop>", "<|system|>", "<|assistant|>"]
# As in GLM, these are not special, so that they survive decoding and reach the parser.
_TAGS = [
    f"<{slash}{tag}>"
    for tag in ["think", "tool_call", "tool_response", "arg_key", "arg_value"]
    for slash in ["", "/"]
]
_ORDINARY_TOKENS = 990
# Digits stand alone. A capital never joins the space before it, so a name is spelled with the
# same tokens in a sentence as in a tool call.
_PIECES = (
    r"\p{N}| ?[^\s\p{L}\p{N}]+ (?=\p{N})| \p{Ll}[\p{L}_]*|\p{L}[\p{L}_]*| ?[^\s\p{L}\p{N}]+|\s"
)


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(trim_blocks=True, lstrip_blocks=True)
    environment.filters["tojson"] = json.dumps
    return environment.from_string(TEMPLATE_PATH.read_text())


def render_prompt(example: tasks.Example) -> str:
    return _template().render(
        messages=example.messages,
        tools=example.tools,
        enable_thinking=example.thinking,
        add_generation_prompt=True,
    )


def train_tokenizer(seed: int) -> Tokenizer:
    """Byte-level BPE, so that any text can be encoded."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(_PIECES), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    rng = Random(seed)
    examples = [tasks.draw_example(rng, held_out=False)[1] for _ in range(1500)]
    corpus = "\n".join(render_prompt(example) + example.reply for example in examples)
    for tag in _SPECIAL_TOKENS + _TAGS:
        corpus = corpus.replace(tag, "\n")
    whole_words = [f" {word}" for word in words.CODE_NAMES + words.CONDITIONS] + words.CONDITIONS
    trainer = trainers.BpeTrainer(
        vocab_size=_ORDINARY_TOKENS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(corpus.splitlines() + 100 * whole_words, trainer)
    tokenizer.add_special_tokens(_SPECIAL_TOKENS)
    tokenizer.add_tokens(_TAGS)
    return tokenizer
