"""The command lines of `vllm serve`."""

import json
import shlex

import pytest

from glm_jax._src.cli import flags, vllm_flags
from glm_jax._src.cli.main import build_parser
from glm_jax._src.core.engine_config import EngineConfig
from glm_jax._src.core.errors import ConfigError
from glm_jax._src.core.plan import Sizes
from glm_jax._src.core.sampling_params import SamplingParams
from glm_jax._src.engine.input_processor import InputProcessor
from glm_jax._src.server.config import ServerConfig
from tests.support.jobs import ROOT

# NVIDIA's, vLLM's recipe and InferenceX's.
PUBLISHED = {
    "nvidia": """--tensor-parallel-size 8 --enable-expert-parallel --reasoning-parser glm45
        --tool-call-parser glm47 --enable-auto-tool-choice --kv-cache-dtype fp8_e4m3
        --served-model-name glm-5.2-nvfp4""",
    "recipe": """--kv-cache-dtype fp8 --tensor-parallel-size 8 --speculative-config.method mtp
        --speculative-config.num_speculative_tokens 5 --tool-call-parser glm47
        --reasoning-parser glm45 --enable-auto-tool-choice --served-model-name glm-5.2-fp8""",
    "inferencex": """--tensor-parallel-size 8 --data-parallel-size 1 --pipeline-parallel-size 1
        --kv-cache-dtype fp8 --trust-remote-code --no-enable-prefix-caching --reasoning-parser glm45
        --tool-call-parser glm47 --enable-auto-tool-choice --chat-template-content-format=string
        --gpu-memory-utilization 0.9 --max-model-len 16384
        --speculative-config '{"method":"mtp","num_speculative_tokens":3}'""",
}
PARSER = build_parser()


def parse(line):
    arguments = PARSER.parse_args(["serve", *shlex.split(line)])
    return (
        flags.engine_config(arguments),
        flags.read_fields(ServerConfig, arguments),
        arguments.notes,
    )


@pytest.fixture
def refusal(capsys):
    def refuse(line):
        with pytest.raises(SystemExit, match="2"):
            parse(line)
        [message] = capsys.readouterr().err.splitlines()
        return message

    return refuse


@pytest.mark.parametrize(("name", "drafts"), [("nvidia", None), ("recipe", 5), ("inferencex", 3)])
def test_published_line_parses(name, drafts):
    """`.ci/run launch` starts each of them."""
    config, _, _ = parse(PUBLISHED[name])
    assert (config.tensor_parallel_size, config.kv_cache_dtype) == (8, "fp8")
    assert config.num_speculative_tokens == drafts


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--model m --tensor_parallel_size=2", {"model": "m", "tensor_parallel_size": 2}),
        (
            "--max-model-len 128k --kv-cache-tokens 1M",
            {"max_model_len": 128_000, "kv_cache_tokens": 2**20},
        ),
        (
            "--max_model_len 128K --max-num-batched-tokens 8.2k",
            {"max_model_len": 131_072, "max_num_batched_tokens": 8200},
        ),
        ("--max-model-len 5 --max-model-len auto --dtype auto --load-format safetensors", {}),
        ("--max-model-len -1 --dtype float --seed 3", {"dtype": "float32", "seed": 3}),
        ("--speculative_config.num-speculative-tokens=2", {"num_speculative_tokens": 2}),
        (
            """--override-generation-config '{"top_k": 5}' --override-generation-config.min_p 1""",
            {"override_generation_config": {"top_k": 5, "min_p": 1}},
        ),
        ("--revision '--max_model_len=1 b'", {"revision": "--max_model_len=1 b"}),
        ("--revision=a_b --download_dir c_d", {"revision": "a_b", "download_dir": "c_d"}),
    ],
)
def test_spellings(line, expected):
    assert parse(line)[0] == EngineConfig(**expected)


@pytest.mark.parametrize(
    ("line", "model", "names", "keys"),
    [
        ("--served-model-name a m", "m", ("a",), ()),
        ("--api-key k m --served-model-name a", "m", ("a",), ("k",)),
        ("--served-model-name a m --served-model-name b", "m", ("b",), ()),
        ("--served-model-name a --api-key k", None, ("a",), ("k",)),
        ("m --served-model-name a b --api-key k l", "m", ("a", "b"), ("k", "l")),
        ("--served-model-name a b --model m", "m", ("a", "b"), ()),
    ],
)
def test_model_is_found_beside_several_names_and_keys(line, model, names, keys):
    engine, server, _ = parse(line)
    assert (engine.model, server.served_model_name, server.api_key) == (model, names, keys)


def test_origins_are_json_or_words():
    for line in ("""--allowed-origins '["a", "b"]'""", "--allowed-origins a b"):
        assert parse(line)[1].allowed_origins == ["a", "b"]


def test_accepted_flags_change_nothing_and_refused_ones_say_what_to_use(refusal):
    plain = parse("")[:2]
    for rule in vllm_flags.RULES:
        for flag, values in rule.uses():
            for line in (f"{flag} {value}".strip() for value in values.split("|")):
                if rule.verdict == "accepted":
                    assert parse(line) == (*plain, [f"{line} changes nothing. {rule.text}."])
                elif rule.verdict == "refused":
                    message = refusal(line)
                    assert flag in message and rule.text in message


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--speculative-config.method eagle", "method 'eagle' is not supported"),
        ("""--speculative-config '{"model": "x"}'""", "model 'x' is not supported"),
        ("--speculative-config {method:mtp}", "expected a JSON object"),
        ("--speculative-config.method", "expected one argument"),
        ("--max-model-len 1.5K", "invalid length value: '1.5K'"),
        ("--served-model-name a b --api-key k l", "give MODEL before"),
        ("--never-heard-of 1", "--never-heard-of"),
    ],
)
def test_mistakes_are_named(refusal, line, cause):
    assert cause in refusal(line)


CONFIG = """# The tray
model: modèle
tensor_parallel_size: 4
port: 9000
api-key: 0123
served-model-name: [5.20, glm]
enable-prefix-caching: false
trust-remote-code: true
enforce-eager: false
max-model-len: 128k
revision:
allowed-origins: ["*"]
speculative-config:
  method: mtp
  num_speculative_tokens: "2"
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_config_file_reads_as_written_and_the_command_line_wins(tmp_path, encoding):
    (path := tmp_path / "serve.yaml").write_text(CONFIG, encoding, newline="\r\n")
    assert parse(f"--port 1 --config {path}") == parse(
        "modèle -tp 4 --port 1 --api-key 0123 --served-model-name 5.20 glm --trust-remote-code "
        "--no-enable-prefix-caching --max-model-len 128000 --allowed-origins * "
        "--num-speculative-tokens 2"
    )
    assert parse(f"other --config {path}")[0].model == "other"


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"prot: 1", "`prot` is not a flag"),
        (b"port: many", "--port: invalid int value"),
        (b"dtype: half", "Use bfloat16"),
        (b"share-gpu: 2", "true or false"),
        (b"- port", "lines of `flag: value`"),
        (b"port: 1\n\thost: a", "line 2"),
        (b"model: mod\xe8le", "UTF-8"),
        (b"# model: mine\n", "must hold lines"),
        (b"max-num-seqs: 2\nport: 1\nmax_num_seqs: 3", "line 3 sets `max_num_seqs` a second time"),
    ],
)
def test_mistake_in_a_config_file_names_the_file(tmp_path, refusal, data, cause):
    (path := tmp_path / "serve.yaml").write_bytes(data)
    message = refusal(f"--config {path}")
    assert f"{path}: " in message and cause in message


def test_quantization_must_be_the_checkpoints_own(tmp_path):
    for section, fits, other in [
        ({"quant_method": "modelopt"}, "modelopt_fp4", "fp8"),
        ({"quant_method": "fp8"}, "fp8", "awq"),
        (None, None, "fp8"),
    ]:
        (tmp_path / "config.json").write_text(json.dumps({"quantization_config": section}))
        vllm_flags.check_quantization(fits, tmp_path)
        with pytest.raises(ConfigError, match=f"--quantization {other} does not fit"):
            vllm_flags.check_quantization(other, tmp_path)


def test_seed_and_overrides_reach_the_requests():
    def settings(line, **given):
        inputs, sizes = InputProcessor(parse(line)[0]), Sizes(512, 1, 64, 0, 8)
        return [
            inputs.make_request([5], SamplingParams(**given), sizes, False).params for _ in "ab"
        ]

    first, second = settings("--seed 1")
    assert [first, second] == settings("--seed 1") and first.seed != second.seed
    overrides = """--override-generation-config '{"temperature": 0.25, "max_new_tokens": 9}'"""
    params, _ = settings(overrides, max_tokens=99)
    assert (params.temperature, params.max_tokens) == (0.25, 9)
    assert settings(overrides, temperature=0.5)[0].temperature == 0.5
    with pytest.raises(ConfigError, match="not num_beams"):
        settings("--override-generation-config.num_beams 2")


def test_the_manual_shows_the_table_and_help_opens_without_it(capsys, monkeypatch):
    assert vllm_flags.markdown_table() in (ROOT / "docs/deployment.md").read_text()
    monkeypatch.setenv("COLUMNS", "100")
    with pytest.raises(SystemExit):
        parse("--help")
    lines = capsys.readouterr().out.splitlines()
    assert next(i for i, line in enumerate(lines) if "vllm serve" in line) > 50
    assert "--tool-call-parser" not in "".join(lines)
