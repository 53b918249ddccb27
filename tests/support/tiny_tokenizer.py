"""A tokenizer and chat template in GLM's format for seeded checkpoints. Id n < 256 is byte n."""

import json

SPECIAL_TOKENS = [
    "<|endoftext|>",
    "[gMASK]",
    "<sop>",
    "<|system|>",
    "<|user|>",
    "<|assistant|>",
    "<|observation|>",
]
# As in the published tokenizer, these are single tokens that survive skip_special_tokens.
TAGS = [
    f"<{slash}{name}>"
    for name in ("think", "tool_call", "tool_response", "arg_key", "arg_value")
    for slash in ("", "/")
]
TOKEN_IDS = {token: 256 + i for i, token in enumerate(SPECIAL_TOKENS + TAGS)}
VOCAB_SIZE = 256 + len(TOKEN_IDS)
EOS_IDS = [TOKEN_IDS[token] for token in ("<|endoftext|>", "<|user|>", "<|observation|>")]

CHAT_TEMPLATE = """\
{{- '[gMASK]<sop>' }}
{%- if tools %}{{ '<|system|>' + tools | tojson(ensure_ascii=False) }}{% endif %}
{%- for turn in messages %}
  {%- set text = turn.content if turn.content is string
                 else (turn.content or []) | map(attribute='text') | join %}
  {%- if turn.role == 'assistant' %}
    {{- '<|assistant|><think>' + (turn.reasoning_content or '') + '</think>' + text }}
    {%- for call in turn.tool_calls or [] %}
      {{- '<tool_call>' + call.function.name }}
      {%- for key, value in call.function.arguments.items() %}
        {{- '<arg_key>' + key + '</arg_key><arg_value>' }}
        {{- (value if value is string else value | tojson(ensure_ascii=False)) + '</arg_value>' }}
      {%- endfor %}
      {{- '</tool_call>' }}
    {%- endfor %}
  {%- elif turn.role == 'tool' %}
    {{- '<|observation|><tool_response>' + text + '</tool_response>' }}
  {%- elif turn.role in ('system', 'user') %}
    {{- '<|' + turn.role + '|>' + text }}
  {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}
  {{- '<|assistant|><think>' + ('</think>' if enable_thinking is false else '') }}
{%- endif %}
"""


def write(folder):
    # Byte-level BPE spells the printable bytes as themselves and the others from U+0100 on.
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    vocab = {chr(byte): byte for byte in printable}
    vocab |= {chr(256 + i): byte for i, byte in enumerate(others)}

    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    byte_level = {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": True,
        "use_regex": True,
    }
    tokenizer = {
        "version": "1.0",
        "added_tokens": [
            {"id": id, "content": token, "special": token in SPECIAL_TOKENS, **flags}
            for token, id in TOKEN_IDS.items()
        ],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocab, "merges": []},
    }
    settings = {"tokenizer_class": "TokenizersBackend", "eos_token": "<|endoftext|>"}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE)
