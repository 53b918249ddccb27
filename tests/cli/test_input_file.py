"""JSON Lines as different editors and shells save them."""

import pytest

from glm_jax._src.cli import prompts
from glm_jax._src.cli.input_file import read_inputs
from glm_jax._src.core.engine_config import EngineConfig
from glm_jax._src.core.errors import RequestError
from glm_jax._src.core.sampling_params import SamplingParams
from glm_jax._src.engine.input_processor import InputProcessor

FIRST, SECOND = '{"prompt": "é\u2028x"}', '{"prompt": [1, 2]}'


def read(tmp_path, data):
    (tmp_path / "in.jsonl").write_bytes(data)
    return read_inputs(str(tmp_path / "in.jsonl"))


@pytest.mark.parametrize(
    "data",
    [
        f"{FIRST}\n{SECOND}".encode(),
        f"\ufeff{FIRST}\r\n\r\n \t\r\n{SECOND}\r\n".encode(),
        f"{FIRST}\r{SECOND}\r".encode(),
        f"\ufeff{FIRST}\n\ufeff{SECOND}\n".encode(),
        f"{FIRST}\r\n{SECOND}\r\n".encode("utf-16"),
    ],
    ids=["no last newline", "bom, crlf, blank lines", "cr", "joined files", "utf-16"],
)
def test_the_way_a_file_was_saved_does_not_change_its_prompts(tmp_path, data):
    assert [line.fields["prompt"] for line in read(tmp_path, data)] == ["é\u2028x", [1, 2]]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (b'{"prompt": "x",}', r"line 3, column 1\d: broken JSON"),
        (b'{"prompt": "\xe9"}', "line 3: byte 0xe9 is not valid UTF-8"),
        (b'["x"]', "line 3: expected an object"),
        (b'{"text": "x"}', "line 3: expected an object with either `prompt` or `messages`"),
        (b'{"prompt": "x", "messages": []}', "line 3: expected an object with either"),
        (b"[" * 200_000, "line 3: the JSON nests too deep"),
    ],
    ids=["comma", "latin-1", "array", "neither", "both", "deep"],
)
def test_a_bad_line_is_named_by_its_number_blank_lines_included(tmp_path, line, expected):
    with pytest.raises(RequestError, match=expected):
        read(tmp_path, SECOND.encode() + b"\r\n\r\n" + line)


def test_a_file_of_blank_lines_is_not_a_silent_success(tmp_path):
    with pytest.raises(RequestError, match="holds no input"):
        read(tmp_path, b"\n\n")


def test_a_null_field_counts_as_left_out(tmp_path):
    (line,) = read(tmp_path, b'{"prompt": "x", "messages": null, "max_tokens": null}')
    assert line.fields == {"prompt": "x"}


def test_whole_numbers_may_be_written_as_pandas_writes_them(tmp_path):
    def prepare(line):
        config = EngineConfig()
        return prompts.prepare(
            read(tmp_path, line), SamplingParams(), config, InputProcessor(config)
        )

    [task] = prepare(b'{"prompt": [5.0, 6], "max_tokens": 20.0, "top_k": 3.0, "seed": 1e3}')
    assert task.prompt.token_ids == [5, 6]
    assert task.params == SamplingParams(max_tokens=20, top_k=3, seed=1000)
    for bad in (b'"max_tokens": 20.5', b'"seed": 1e17'):
        with pytest.raises(RequestError, match="line 1"):
            prepare(b'{"prompt": "a", %s}' % bad)
