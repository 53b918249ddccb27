"""All that passes between the scheduler and the runner. Plain data: it is sent to every rank.

A running request owns one *slot*. The device keeps each slot's length, last token, drafts, page
table and sampling settings, so a plan can name a slot to decode before the host has read what
the previous step sampled.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from glm_jax._src.core.model_config import PAGE_SIZE
from glm_jax._src.core.sampling_params import SamplingParams

# In a larger step the ranks divide the tokens among them, for the work that each would repeat.
MAX_UNSPLIT_TOKENS = 128


@dataclasses.dataclass(frozen=True)
class Sizes:
    """The limits that the runner settled on, from the settings, the model and the memory."""

    max_model_len: int
    max_num_seqs: int
    # A decode counts as 1 + num_speculative_tokens tokens, a chunk as its length.
    max_num_batched_tokens: int
    num_speculative_tokens: int
    # Pages 0 to num_pages - 1 are all the scheduler's to hand out.
    num_pages: int
    # False where the build lacks the custom call that receives `TokenMasks`.
    takes_masks: bool = True

    def cache_tokens(self, shared_by: int = 1) -> int:
        """The cache's capacity, or that of an equal share of its pages."""
        return self.num_pages // shared_by * PAGE_SIZE

    @property
    def lookahead(self) -> int:
        """Positions past a slot's length that one decode, or a prompt's last chunk, may write.

        Positions from `max_model_len` on are never written and need no page.
        """
        return max(1, 2 * self.num_speculative_tokens)


@dataclasses.dataclass(frozen=True)
class Admission:
    """Gives a slot to a request, new or preempted. Its pages come as `PageWrite`s."""

    slot: int
    # With no None left in temperature, top_p, top_k (0 is off), min_p, repetition_penalty, seed.
    params: SamplingParams
    # The prompt, then what was generated before a preemption. The penalties start from these.
    token_ids: np.ndarray
    prompt_length: int
    # What `min_tokens` holds back: the request's stop ids and the end-of-text ids.
    stop_token_ids: Sequence[int]
    # Rows of the head from here on have no token and are never sampled.
    vocab_limit: int


class PageWrite(NamedTuple):
    """Sets entries `first` onwards of a slot's page table."""

    slot: int
    first: int
    pages: Sequence[int]


@dataclasses.dataclass(frozen=True)
class Chunk:
    """Known tokens to run at positions `start` onwards. Earlier positions are in the cache."""

    slot: int
    start: int
    token_ids: np.ndarray
    # The token after the chunk. None ends the prefill: the step samples, and the slot may be
    # among the decodes of the very next plan.
    next_token: int | None
    # Score each following token, with this many of the likeliest beside it.
    prompt_logprobs: int | None = None


@dataclasses.dataclass(frozen=True)
class StepPlan:
    """One step. Admissions take effect first, then page writes. A slot runs at most once."""

    admissions: Sequence[Admission] = ()
    page_writes: Sequence[PageWrite] = ()
    decodes: Sequence[int] = ()
    chunks: Sequence[Chunk] = ()
    # Unless 0, the step waits for the `TokenMasks` with this ticket before it samples.
    mask_ticket: int = 0


class TokenMasks(NamedTuple):
    """The tokens that a step may sample. They follow its plan, since they need the step before.

    Tickets count the constrained steps from 1, and start again after `MAX_TICKET`.
    """

    ticket: int
    # int32 [n, mask_words]; bit t % 32 of word t // 32 allows token t.
    masks: np.ndarray
    # [requests, 1 + drafts], decodes then chunks: each sampling row's index into `masks`.
    rows: np.ndarray


MAX_TICKET = 1 << 30


def mask_words(vocab_size: int) -> int:
    return -(-vocab_size // 32)


class Scores(NamedTuple):
    """Log-probabilities of n tokens under the model, before penalties and temperature."""

    logprobs: np.ndarray  # [n]
    # [n, MAX_LOGPROBS], likeliest first. Filled only for a request that asked for them.
    top_ids: np.ndarray
    top_logprobs: np.ndarray
    ranks: np.ndarray  # [n], from 1 for the likeliest


@dataclasses.dataclass(frozen=True)
class Sampled:
    """What one slot yielded: its accepted drafts, then one more token.

    After a decode the slot's length has grown by `len(token_ids)`; the last token is not in the
    cache yet. The device knows no stop condition, so the host cuts the list.
    """

    token_ids: list[int]
    scores: Scores
    # False when the logits held NaN or infinity. The tokens are then junk.
    finite: bool
    # What the slot's next decode will verify.
    drafts: Sequence[int] = ()


@dataclasses.dataclass(frozen=True)
class StepResult:
    # By slot, for decodes and for chunks that ended a prefill.
    sampled: dict[int, Sampled]
    # By slot, for chunks that asked. Entry i scores the token at position `start + i + 1`; a
    # chunk with no next token has one entry fewer than it has tokens.
    prompt_scores: dict[int, Scores]
    # By slot, with `aux_hidden_state_layers`: [tokens that entered the cache, layers, hidden].
    aux_hidden_states: dict[int, np.ndarray]
    # The same, with `enable_return_routed_experts`: [tokens, layers, top_k].
    routed_experts: dict[int, np.ndarray] = dataclasses.field(default_factory=dict)
