"""The flags against the settings and the manual."""

import dataclasses
import re

from glm_jax._src.cli import flags, serve
from glm_jax._src.cli.generate import shrink_batch
from glm_jax._src.cli.main import build_parser
from glm_jax._src.core.engine_config import EngineConfig
from tests.support.jobs import ROOT


def config_of(*arguments):
    return flags.engine_config(build_parser().parse_args(["serve", *arguments]))


def test_no_engine_setting_lacks_a_flag():
    with_flags = {name for helps in flags.ENGINE_HELP.values() for name in helps}
    fields = {field.name for field in dataclasses.fields(EngineConfig)}
    assert fields - with_flags == {
        "model",
        "aux_hidden_state_layers",
        "enable_return_routed_experts",
        "logprobs_mode",
        *serve._SAMPLING_HELP,
    }


def test_flags_reach_the_settings_with_their_types_and_defaults():
    assert config_of() == EngineConfig()
    given = config_of("m", "-tp", "4", "--no-enable-prefix-caching", "--kv-offloading-size", "1.5")
    assert given == EngineConfig(
        model="m", tensor_parallel_size=4, enable_prefix_caching=False, kv_offloading_size=1.5
    )


def test_generate_shrinks_the_batch_to_its_input_and_never_grows_it():
    def sizes(lengths, **given):
        config = shrink_batch(EngineConfig(**given), lengths)
        return config.max_num_seqs, config.max_num_batched_tokens

    assert sizes([20]) == (1, 64)
    assert sizes([60, 60]) == (2, 256)
    assert sizes([3000] * 100) == (None, None)
    assert sizes([20] * 3, max_num_seqs=2, max_num_batched_tokens=16) == (2, 16)


def test_the_manual_names_every_flag():
    def options(parser):
        for action in parser._actions:
            yield from action.option_strings
            if isinstance(action.choices, dict):
                for command in action.choices.values():
                    yield from options(command)

    pages = " ".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    documented = set(re.findall(r"(?<![\w-])--?[a-z][a-z-]*", pages))
    assert set(options(build_parser())) - documented <= {"-h", "--enable-prefix-caching"}
