"""Checks a prompt and its settings against the model, and fills in the checkpoint's defaults."""

import dataclasses
import numbers
import random
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from glm_jax._src.core.engine_config import EngineConfig
from glm_jax._src.core.errors import CheckpointError, ConfigError, ContextLengthError, RequestError
from glm_jax._src.core.json_file import read_json_object
from glm_jax._src.core.model_config import ModelConfig
from glm_jax._src.core.plan import Sizes
from glm_jax._src.core.sampling_params import SamplingParams
from glm_jax._src.engine.request import Request
from glm_jax._src.engine.tokens import Tokens
from glm_jax._src.text.grammar.compiler import GrammarCompiler
from glm_jax._src.text.grammar.matcher import Grammar, Matcher
from glm_jax._src.text.stream import TextStream
from glm_jax._src.text.tokenizer import Tokenizer
from glm_jax._src.weights.resolve import find_engine_model

TokenIds = Sequence[int] | np.ndarray

_NEUTRAL = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}
# Any smaller top-p also keeps just the likeliest token, and might round to zero in float32.
_SMALLEST_TOP_P = 1e-9


class InputProcessor:
    """Reads only a checkpoint's small files, so a fault in them shows before any weight loads."""

    def __init__(self, config: EngineConfig) -> None:
        self._config = config
        self.folder = find_engine_model(config).path
        self.model_config = model = ModelConfig.from_folder(self.folder)
        self.vocab_size = model.vocab_size
        has_tokenizer = (self.folder / "tokenizer.json").is_file()
        # A placeholder's text is nonsense, which only dummy weights excuse.
        self._has_text = has_tokenizer or config.load_format == "dummy"
        self.tokenizer = (
            Tokenizer(self.folder) if has_tokenizer else Tokenizer.placeholder(model.vocab_size)
        )
        self.vocab_limit = min(self.tokenizer.vocab_size, model.vocab_size)
        overrides = config.override_generation_config or {}
        self.defaults = _override(
            _read_generation_config(self.folder / "generation_config.json"), overrides
        )
        if self.defaults.max_tokens == 0:
            raise ConfigError("max_new_tokens in the generation config must be at least 1, not 0")
        # As in vLLM, the operator's maximum binds every request. The checkpoint's is a default.
        self._reply_limit = overrides.get("max_new_tokens")
        self._seeds = random.Random(config.seed)
        self.eos_token_ids = {*model.eos_token_ids, *self.defaults.stop_token_ids}
        self.grammars = GrammarCompiler(self.tokenizer, model.vocab_size, self.eos_token_ids)
        if has_tokenizer:
            self.grammars.prepare_in_background()

    def encode(self, text: str) -> list[int]:
        self.require_tokenizer("a text prompt")
        return self.tokenizer.encode(text)

    def require_tokenizer(self, what: str) -> None:
        if not self._has_text:
            raise RequestError(f"{what} needs a tokenizer, and {self.folder} has no tokenizer.json")

    def check_prompt(
        self, token_ids: TokenIds, max_model_len: int, params: SamplingParams | None = None
    ) -> np.ndarray:
        """The prompt as an int32 array of its own. To be scored, it may fill the context."""
        if not isinstance(token_ids, Sequence):
            token_ids = np.asarray(token_ids)
            if token_ids.ndim != 1:
                raise RequestError("a prompt must be text or a flat list of token ids")
        if not len(token_ids):
            raise RequestError("the prompt is empty")
        scored = params is not None and (
            params.max_tokens == 0 or params.prompt_logprobs is not None
        )
        if len(token_ids) >= max_model_len + scored:
            raise ContextLengthError(
                f"the prompt has {len(token_ids)} tokens, and this model's maximum context length "
                f"is {max_model_len} tokens, the reply included"
            )
        typed = isinstance(token_ids, np.ndarray) and token_ids.dtype != object
        for kind in set(map(type, token_ids[:1] if typed else token_ids)):
            if kind is bool or not issubclass(kind, numbers.Integral):
                value = next(value for value in token_ids if type(value) is kind)
                raise RequestError(f"a token id must be a whole number, not {value!r:.80}")
        prompt = np.asarray(token_ids)
        self._check_ids("the prompt", [prompt.min(), prompt.max()])
        return prompt.astype(np.int32)

    def prepare_prompt(
        self, token_ids: TokenIds, sizes: Sizes, params: SamplingParams | None = None
    ) -> Tokens:
        return Tokens(
            self.check_prompt(token_ids, sizes.max_model_len, params),
            drafting=sizes.num_speculative_tokens > 0,
            cacheable=self._config.enable_prefix_caching,
        )

    def make_request(
        self,
        prompt: TokenIds | Tokens,
        params: SamplingParams,
        sizes: Sizes,
        starts_in_reasoning: bool,
        grammar: Grammar | None = None,
    ) -> Request:
        if not isinstance(prompt, Tokens):
            prompt = self.prepare_prompt(prompt, sizes, params)
        tokens = prompt.fork()
        grammar = grammar or self.grammars.compile(params.structured_outputs)
        self.check_params(params, grammar)
        if grammar and not sizes.takes_masks:
            raise RequestError("a constrained reply needs glm-jax's compiled part for this device")
        params = self._resolve(params, sizes.max_model_len - len(tokens))
        text = TextStream(
            self.tokenizer,
            params.stop,
            min_tokens=params.min_tokens,
            include_stop=params.include_stop_str_in_output,
            skip_special_tokens=params.skip_special_tokens,
            starts_in_reasoning=starts_in_reasoning,
        )
        return Request(
            tokens,
            params,
            eos_token_ids=self.eos_token_ids,
            text=text if self._has_text else None,
            wants_aux_states=bool(self._config.aux_hidden_state_layers),
            matcher=Matcher(grammar, starts_in_reasoning) if grammar else None,
        )

    def check_params(self, params: SamplingParams, grammar: Grammar | None = None) -> None:
        self._check_ids("logit_bias", list(params.logit_bias or ()))
        self._check_ids("stop_token_ids", params.stop_token_ids)
        if params.stop:
            self.require_tokenizer("a stop string")
        if grammar is not None and grammar.start is not None:
            self.require_tokenizer("a constrained reply")
            for name, value in (
                ("min_tokens", params.min_tokens),
                ("ignore_eos", params.ignore_eos),
                ("--synthetic-acceptance-length", self._config.synthetic_acceptance_length),
            ):
                if value:
                    raise RequestError(f"{name} does not go with a constraint on the reply")

    def _resolve(self, params: SamplingParams, room: int) -> SamplingParams:
        """Leaves no sampling setting None, and no more than `room` tokens to generate."""
        values = {
            name: _first_given(getattr(params, name), getattr(self.defaults, name), neutral)
            for name, neutral in _NEUTRAL.items()
        }
        values["top_k"] = max(values["top_k"], 0)
        values["top_p"] = max(values["top_p"], _SMALLEST_TOP_P)
        room = min(room, self._reply_limit or room)
        max_tokens = min(_first_given(params.max_tokens, self.defaults.max_tokens, room), room)
        return dataclasses.replace(
            params,
            max_tokens=max_tokens,
            min_tokens=min(params.min_tokens, max_tokens),
            seed=self._seeds.getrandbits(63) if params.seed is None else params.seed,
            # Compiled by now, and of no use to the ranks.
            structured_outputs=None,
            **values,
        )

    def _check_ids(self, where: str, token_ids: Sequence[int]) -> None:
        for token_id in token_ids:
            if not 0 <= token_id < self.vocab_size:
                raise RequestError(
                    f"token id {token_id} in {where} is out of range: the vocabulary has ids 0 to "
                    f"{self.vocab_size - 1}"
                )


def _first_given(*values: Any) -> Any:
    return next(value for value in values if value is not None)


def _override(defaults: SamplingParams, overrides: Mapping[str, Any]) -> SamplingParams:
    names = {name: name for name in _NEUTRAL} | {"max_new_tokens": "max_tokens"}
    try:
        if unknown := [key for key in overrides if key not in names]:
            raise RequestError(f"it takes {', '.join(names)}; not {unknown[0]}")
        return dataclasses.replace(defaults, **{names[key]: v for key, v in overrides.items()})
    except RequestError as error:
        raise ConfigError(f"--override-generation-config: {error}") from None


def _read_generation_config(path: Path) -> SamplingParams:
    """The checkpoint's defaults, with its end-of-text ids as `stop_token_ids`."""
    raw = read_json_object(path, optional=True)
    try:
        values: dict[str, Any] = {name: raw.get(name) for name in _NEUTRAL}
        if raw.get("do_sample") is False:
            values["temperature"] = 0.0
        eos = raw.get("eos_token_id")
        eos = [eos] if isinstance(eos, int) else eos or ()
        return SamplingParams(max_tokens=raw.get("max_new_tokens"), stop_token_ids=eos, **values)
    except ValueError as error:
        raise CheckpointError(f"cannot use {path}: {error}") from None
