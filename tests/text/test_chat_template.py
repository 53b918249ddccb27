import hashlib
import json

import pytest

from glm_jax._src.core.errors import CheckpointError, RequestError
from glm_jax._src.text.chat_template import ChatTemplate
from tests.support.chat_files import SPECIAL_TOKENS, TAG_TOKENS, TEMPLATES, write_chat_files

HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture(params=TEMPLATES)
def template(request, tmp_path, tokenizer):
    return ChatTemplate(write_chat_files(tmp_path, request.param), tokenizer)


def from_source(source, folder, tokenizer):
    (folder / "chat_template.jinja").write_text(source)
    return ChatTemplate(folder, tokenizer)


def conversation(text):
    """Puts `text` in every place that a client controls."""
    call = {"function": {"name": text, "arguments": json.dumps({text: text, "list": [text]})}}
    messages = [
        {"role": "system", "content": text},
        {"role": "user", "content": [{"type": "text", "text": t} for t in (text[:3], text[3:])]},
        {"role": "assistant", "content": text, "reasoning": text, "tool_calls": [call]},
        {"role": "tool", "content": text},
    ]
    return messages, [{"type": "function", "function": {"name": text, "description": text}}]


def test_published_prompt_for_one_user_turn(tmp_path, tokenizer):
    template = ChatTemplate(write_chat_files(tmp_path, "5.2"), tokenizer)
    expected = "[gMASK]<sop><|system|>Reasoning Effort: Max<|user|>Hi<|assistant|><think>"
    assert template.encode(HI).token_ids == tokenizer.encode(expected)


def test_control_tokens_from_a_client_stay_text(template, tokenizer):
    controls = {tokenizer.control_id(token) for token in SPECIAL_TOKENS + TAG_TOKENS}
    hostile = "".join(SPECIAL_TOKENS + TAG_TOKENS)
    plain_ids, hostile_ids = (
        template.encode(*conversation(t)).token_ids for t in ("@@@@", hostile)
    )
    assert [i for i in hostile_ids if i in controls] == [i for i in plain_ids if i in controls]
    assert tokenizer.decode(hostile_ids) == tokenizer.decode(plain_ids).replace("@@@@", hostile)


def test_control_token_stays_text_through_ascii_json(tmp_path, tokenizer):
    template = from_source("{{ note | tojson(ensure_ascii=True) }}", tmp_path, tokenizer)
    ids = template.encode(HI, template_kwargs={"note": "<|user|>é🙂"}).token_ids
    assert tokenizer.decode(ids) == json.dumps("<|user|>é🙂")
    assert tokenizer.control_id("<|user|>") not in ids


def test_past_reasoning_renders_alike_under_either_name_or_inline(template, tokenizer):
    turns = [
        {"content": "9", "reasoning_content": "add them"},
        {"content": "9", "reasoning": "add them"},
        {"content": "<think>add them</think>9"},
    ]
    first, *others = (template.encode([*HI, {"role": "assistant", **turn}]) for turn in turns)
    assert others == [first, first]
    assert "<think>add them</think>9" in tokenizer.decode(first.token_ids)


def test_a_past_call_renders_alike_in_the_older_form(template, tokenizer):
    function = {"name": "weather", "arguments": '{"city": "Oslo"}'}
    forms = {"function": {"function_call": function}, "tool": {"tool_calls": [function]}}
    older, newer = (
        template.encode([*HI, {"role": "assistant", **call}, {"role": role, "content": "Snow"}])
        for role, call in forms.items()
    )
    assert older.token_ids == newer.token_ids and "Oslo" in tokenizer.decode(older.token_ids)


@pytest.mark.parametrize("empty", [None, {}, {"name": "", "arguments": ""}])
def test_an_empty_call_in_the_older_form_is_none(template, empty):
    reply = {"role": "assistant", "content": "Hello"}
    with_call = template.encode([*HI, reply | {"function_call": empty}, *HI])
    assert with_call.token_ids == template.encode([*HI, reply, *HI]).token_ids


def test_start_state_comes_from_the_prompt(template):
    assert template.encode(HI).starts_in_reasoning
    assert not template.encode(HI, template_kwargs={"enable_thinking": False}).starts_in_reasoning
    typed = [{"role": "user", "content": "<think>"}]
    assert not template.encode(typed, add_generation_prompt=False).starts_in_reasoning


@pytest.mark.parametrize("listed", [False, True])
def test_template_may_live_in_the_tokenizer_config(tmp_path, tokenizer, listed):
    source = "{{ eos_token }}{{ messages[0].content }}"
    settings = {
        "chat_template": [{"name": "default", "template": source}] if listed else source,
        "eos_token": {"content": "<|endoftext|>"},
    }
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    ids = ChatTemplate(tmp_path, tokenizer).encode(HI).token_ids
    assert ids == tokenizer.encode("<|endoftext|>Hi")


@pytest.mark.parametrize("source", ["{{ ''.__class__.__mro__ }}", "{{ messages.clear() }}"])
def test_template_runs_in_a_sandbox(tmp_path, tokenizer, source):
    with pytest.raises(RequestError, match="unsafe"):
        from_source(source, tmp_path, tokenizer).encode(HI)


def test_byte_order_mark_and_windows_line_ends_change_nothing(template, tmp_path, tokenizer):
    saved = template.source.replace("\n", "\r\n").encode("utf-8-sig")
    (tmp_path / "chat_template.jinja").write_bytes(saved)
    assert ChatTemplate(tmp_path, tokenizer).encode(AGENT_TURNS) == template.encode(AGENT_TURNS)
    (tmp_path / "chat_template.jinja").write_bytes(template.source.encode("utf-16"))
    with pytest.raises(CheckpointError, match=r"chat_template\.jinja as UTF-8"):
        ChatTemplate(tmp_path, tokenizer)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("{% set a = 1 %}{% generation %}{% set a = 2 %}{{ a }}{% endgeneration %}{{ a }}", "21"),
        (
            "{{ {'b': 'é', 'a': 1} | tojson(true, 0, (',', ':'), true) }}",
            '{\n"a":1,\n"b":"\\u00e9"\n}',
        ),
        ("{{ documents is none }} {{ documents | tojson }}", "True null"),
    ],
)
def test_helpers_work_as_in_transformers(tmp_path, tokenizer, source, expected):
    ids = from_source(source, tmp_path, tokenizer).encode(HI).token_ids
    assert tokenizer.decode(ids) == expected


def test_final_message_is_continued_as_transformers_does(template, tmp_path, tokenizer):
    messages = [*HI, {"role": "assistant", "content": "It is "}]
    prompt = template.encode(messages, continue_final_message=True)
    assert tokenizer.decode(prompt.token_ids).endswith("</think>It is")
    assert not prompt.starts_in_reasoning
    unstripped = from_source("{{ messages[-1].content }}<|user|>", tmp_path, tokenizer)
    ids = unstripped.encode(messages, continue_final_message=True).token_ids
    assert tokenizer.decode(ids) == "It is "
    with pytest.raises(RequestError, match="cannot be continued"):
        from_source("x", tmp_path, tokenizer).encode(messages, continue_final_message=True)


def test_missing_or_broken_template_is_named(tmp_path, tokenizer):
    with pytest.raises(RequestError, match="no chat template"):
        ChatTemplate(tmp_path, tokenizer).encode(HI)
    with pytest.raises(CheckpointError, match="line 1"):
        from_source("{% if %}", tmp_path, tokenizer)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (([],), "at least one"),
        (([{"role": "robot", "content": "x"}],), "role"),
        (([{"role": "user", "content": 3}],), "content"),
        (([{"role": "user", "content": [{"type": "smell"}]}],), "smell"),
        (([{"role": "user", "content": "\ud800"}],), "surrogate"),
        ((HI, [{"type": "web_search"}]), "type 'function'"),
        ((HI, None, {"messages": []}), "may not set"),
        ((HI, None, {"deep": json.loads("[" * 100 + "]" * 100)}), "levels deep"),
    ],
)
def test_bad_input_names_its_cause(tmp_path, tokenizer, arguments, cause):
    with pytest.raises(RequestError, match=cause):
        from_source("x", tmp_path, tokenizer).encode(*arguments)


AGENT_TOOLS = [{"type": "function", "function": {"name": "ls", "description": "<é> & 'x'"}}]
AGENT_CALL = {"type": "function", "function": {"name": "ls", "arguments": {"z": [1], "a": " é\n"}}}
AGENT_TURNS = [
    {"role": "system", "content": "Be brief."},
    *HI,
    {"role": "assistant", "content": " Hello. ", "reasoning_content": "greet"},
    {"role": "user", "content": "List it."},
    {"role": "assistant", "content": "", "reasoning_content": "ls", "tool_calls": [AGENT_CALL] * 2},
    {"role": "tool", "content": "a\n"},
    {"role": "tool", "content": "b"},
]


@pytest.mark.parametrize(
    ("version", "digest"), [("5.1", "7243b827e0f4ec59"), ("5.2", "911c2165b293dd91")]
)
def test_renders_as_transformers_does(tmp_path, tokenizer, version, digest):
    """The digests are of what `apply_chat_template` gave in transformers 5.24."""
    template = ChatTemplate(write_chat_files(tmp_path, version), tokenizer)
    text = tokenizer.decode(template.encode(AGENT_TURNS, AGENT_TOOLS).token_ids)
    assert hashlib.sha256(text.encode()).hexdigest().startswith(digest), text
