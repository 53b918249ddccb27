"""Examples as rows of tokens, with the hints that teach the indexer where to look."""

from random import Random
from typing import Any, NamedTuple

import numpy as np
from tokenizers import Encoding, Tokenizer

from demo_training import tasks, text, words

ROW_LENGTH = 256
MAX_POSITIONS = 8192
# The indexer learns to keep this many of the latest tokens. The tasks need no more than that.
RECENT_TOKENS = 44
_NAME_REACH = 24


class Batch(NamedTuple):
    """Each field is int32 [rows, ROW_LENGTH]. A row holds several examples, then padding."""

    tokens: Any
    positions: Any
    example: Any  # Counts from 1 in each row; 0 on padding.
    task: Any  # Index into tasks.TASKS.
    is_reply: Any
    is_evidence: Any
    seeks_evidence: Any
    latest_name: Any  # Index into words.CODE_NAMES plus 1, if one was just mentioned; or 0.
    copy_distance: Any  # How many columns back the next token can be copied from, plus 1; or 0.


def _token_span(encoding: Encoding, start: int, length: int) -> slice:
    return slice(encoding.char_to_token(start), encoding.char_to_token(start + length - 1) + 1)


def _spread_positions(rng: Random, fields: Batch, prompt_length: int) -> None:
    """Skips positions here and there, so that short rows teach distances up to MAX_POSITIONS."""
    far_tokens = prompt_length - RECENT_TOKENS
    if far_tokens < 4:
        return
    for _ in range(rng.choice([0, 1, 1, 2])):
        column = rng.randrange(3, far_tokens)
        room = MAX_POSITIONS - 4 - fields.positions[-1]
        if room > 0 and not fields.is_evidence[column : column + 4].any():
            fields.positions[column:] += int(room * rng.random() ** 2.5)


def _mark_latest_names(fields: Batch, name_numbers: np.ndarray) -> None:
    names = name_numbers[fields.tokens]
    latest = np.maximum.accumulate(np.arange(len(names)) * (names > 0))
    is_near = fields.positions - fields.positions[latest] < _NAME_REACH
    fields.latest_name[:] = names[latest] * is_near


def encode_example(rng: Random, tokenizer: Tokenizer, task: str, example: tasks.Example) -> Batch:
    prompt, reply = text.render_prompt(example), example.reply
    last_text = example.messages[-1]["content"]
    if task == "addition" and last_text.endswith("\nAnswer:") and rng.random() < 0.3:
        # A harness may also send its question as plain text, without the template.
        prompt, reply = last_text, f"\n{example.reasoning}\n{example.answer}<|endoftext|>"
    asked, answered = tokenizer.encode(prompt), tokenizer.encode(reply)
    start, length = len(asked), len(asked) + len(answered)
    fields = Batch(*np.zeros((len(Batch._fields), length), np.int32))
    fields.tokens[:] = asked.ids + answered.ids
    fields.positions[:] = np.arange(length)
    fields.task[:] = list(tasks.TASKS).index(task)
    fields.is_reply[start:] = 1
    if example.evidence:
        found = prompt.index(example.evidence)
        fields.is_evidence[_token_span(asked, found, len(example.evidence))] = 1
        inside = example.evidence.find(example.quote)
        quoted = found + inside if inside >= 0 else prompt.rindex(f" {example.quote}") + 1
        source = _token_span(asked, quoted, len(example.quote))
        written = reply.index(example.quote) if inside >= 0 else reply.rindex(example.quote)
        copy = _token_span(answered, written, len(example.quote))
        fields.seeks_evidence[start - 1 : start + copy.stop - 1] = 1
        distance = start + copy.start - source.start
        fields.copy_distance[start + copy.start - 1 : start + copy.stop - 1] = distance
    _spread_positions(rng, fields, start)
    return fields


def make_rows(tokenizer_json: str, seed: str, count: int, held_out: bool) -> np.ndarray:
    """Packs fresh examples into int16 [len(Batch._fields), count, ROW_LENGTH]."""
    rng, tokenizer = Random(seed), Tokenizer.from_str(tokenizer_json)
    rows = np.zeros((len(Batch._fields), count, ROW_LENGTH), np.int16)
    used, examples = np.zeros(count, int), np.zeros(count, int)
    name_numbers = np.zeros(tokenizer.get_vocab_size(), int)
    for number, name in enumerate(words.CODE_NAMES, start=1):
        (token,) = tokenizer.encode(f" {name}").ids
        name_numbers[token] = number
    misfits = 0
    # Stopping soon after rows stop taking examples keeps short tasks from gaining on long ones.
    while misfits <= count // 8:
        fields = encode_example(rng, tokenizer, *tasks.draw_example(rng, held_out))
        length = len(fields.tokens)
        if length > ROW_LENGTH:
            continue
        row = np.argmax(used + length <= ROW_LENGTH)
        if used[row] + length > ROW_LENGTH:
            misfits += 1
            continue
        _mark_latest_names(fields, name_numbers)
        examples[row] += 1
        fields.example[:] = examples[row]
        rows[:, row, used[row] : used[row] + length] = fields
        used[row] += length
    return rows[:, np.random.default_rng(rng.getrandbits(32)).permutation(count)]
