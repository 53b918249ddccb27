"""One request: what it has produced so far, and whether a sampled token ends it."""

from collections.abc import Collection

import numpy as np

from glm_jax._src.core.errors import GlmError
from glm_jax._src.core.plan import Sampled, Scores
from glm_jax._src.core.sampling_params import SamplingParams
from glm_jax._src.engine.deltas import Delta, FinishReason
from glm_jax._src.engine.logprobs import Logprobs, PromptLogprobs
from glm_jax._src.engine.tokens import Tokens
from glm_jax._src.text.grammar.matcher import Matcher
from glm_jax._src.text.stream import TextStream


class Request:
    """Outlives preemption. `params` has its defaults filled in, and `max_tokens` fits the model."""

    def __init__(
        self,
        tokens: Tokens,
        params: SamplingParams,
        *,
        eos_token_ids: Collection[int] = (),
        text: TextStream | None = None,
        wants_aux_states: bool = False,
        matcher: Matcher | None = None,
    ) -> None:
        assert params.max_tokens is not None
        self.tokens = tokens
        self.params = params
        self.matcher = matcher
        self.max_tokens = params.max_tokens
        self.held_back_ids = sorted({*params.stop_token_ids, *eos_token_ids})
        # None until the request is first admitted.
        self.num_cached_tokens: int | None = None
        self.admission_time = 0.0
        self._stop_ids = set(params.stop_token_ids if params.ignore_eos else self.held_back_ids)
        self._text = text
        self._prompt_logprobs = PromptLogprobs(tokens.prompt, params.prompt_logprobs or 0)
        self._wants_aux_states = wants_aux_states
        self._aux_states: list[np.ndarray] = []
        self._num_aux_rows = 0

    @property
    def scores_prompt(self) -> bool:
        return self.params.prompt_logprobs is not None and not self.tokens.generated

    @property
    def num_computed(self) -> int:
        """Of an ended request: the tokens that went through the model, all but a last generated."""
        return len(self.tokens) - bool(self.tokens.generated)

    @property
    def num_skippable_tokens(self) -> int:
        """How many leading tokens may come from the cache, which keeps no scores or states."""
        limit = len(self.tokens) - 1
        if self.scores_prompt:
            limit = min(limit, len(self._prompt_logprobs) - 1)
        if self._wants_aux_states:
            limit = min(limit, self._num_aux_rows)
        return limit

    def add_prompt_scores(self, start: int, scores: Scores) -> None:
        """Takes the scores of tokens `start + 1` onwards, less those from before a preemption."""
        self._prompt_logprobs.add(start + 1, scores)

    def add_aux_states(self, start: int, states: np.ndarray) -> None:
        self._aux_states.append(states[self._num_aux_rows - start :])
        self._num_aux_rows += len(self._aux_states[-1])

    def accept(self, sampled: Sampled) -> Delta:
        """Appends a step's tokens up to the first that ends the request, and drops the rest."""
        delta = Delta(
            num_cached_tokens=self.num_cached_tokens or 0, admission_time=self.admission_time
        )
        if self.scores_prompt:
            delta.prompt_logprobs = self._prompt_logprobs
        if self.max_tokens == 0:
            delta.finish_reason = "length"
        for token_id in sampled.token_ids:
            if not delta.finish_reason:
                self._append(token_id, delta)
        if delta.finish_reason:
            self._finish(delta)
        if self.params.logprobs is not None:
            delta.logprobs = Logprobs(self.params.logprobs)
            delta.logprobs.add(delta.token_ids, sampled.scores)
        return delta

    def cut_short(self, reason: FinishReason, error: GlmError | None = None) -> Delta:
        """The last delta of a request that was aborted or has failed."""
        cached = self.num_cached_tokens or 0
        return Delta(num_cached_tokens=cached, finish_reason=reason, error=error)

    def _append(self, token_id: int, delta: Delta) -> None:
        if self.matcher and (error := self.matcher.advance(token_id)):
            delta.finish_reason, delta.error = "error", error
            return
        generated = self.tokens.generated
        generated.append(token_id)
        delta.token_ids.append(token_id)
        if token_id in self._stop_ids and len(generated) > self.params.min_tokens:
            delta.finish_reason = "stop"
            delta.stop_reason = token_id if token_id in self.params.stop_token_ids else None
            return
        if self._text is not None:
            delta.text += self._text.push(token_id)
            if self._text.stop_string is not None:
                delta.finish_reason, delta.stop_reason = "stop", self._text.stop_string
                return
        if len(generated) == self.max_tokens:
            delta.finish_reason = "length"

    def _finish(self, delta: Delta) -> None:
        if self._text is not None:
            delta.text += self._text.flush()
        if self._aux_states:
            delta.aux_hidden_states = np.concatenate(self._aux_states)[: self.num_computed]
