"""How long a step with prefill chunks takes, so that decoding requests never wait long for one.

The estimate comes from the model's sizes, not from a clock, so equal traffic gets equal steps.
"""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Self

from glm_jax._src.core.model_config import ModelConfig
from glm_jax._src.core.plan import MAX_UNSPLIT_TOKENS

# The promise is 200 ms. The rest is for the links, the host and the estimate's error.
MAX_STEP_MS = 180.0

# Fitted to `glm-jax bench prefill --kernels portable` on one TP4 rank of GLM-5.2-NVFP4 on an H200.
# Those kernels are the slower ones. The measurements are in tests/engine/test_step_cost.py.
_MS_PER_EXPERT_BYTE = 3.33e-10
_MS_PER_TOKEN_AND_WEIGHT = 7.05e-12
_MS_PER_INDEXER_PRODUCT = 5.55e-12

_BYTES_PER_WEIGHT = {"nvfp4": 9 / 16, "fp8": 1, "dense": 2}


@dataclasses.dataclass(frozen=True)
class StepCost:
    # Any chunk reads nearly every expert.
    fixed_ms: float
    # Paid for padding too.
    ms_per_token: float
    # The indexer scores each token against every position before it.
    ms_per_token_and_position: float
    # The token counts that steps with chunks are padded to, smallest first.
    bucket_tokens: Sequence[int]
    # Those that share the indexer's work in a large step.
    ranks: int = 1

    @classmethod
    def of_model(cls, model: ModelConfig, ranks: int, bucket_tokens: Sequence[int]) -> Self:
        """`ranks` split each layer. A token passes all pipeline stages, so those save no time."""
        layers, moe_layers = len(model.layer_is_moe), sum(model.layer_is_moe)
        expert = 3 * model.hidden_size * model.moe_intermediate_size
        stored = moe_layers * model.n_routed_experts * expert
        head = (
            model.q_lora_rank * (model.qk_nope_head_dim + model.qk_rope_head_dim)
            + model.kv_lora_rank * (model.qk_nope_head_dim + model.v_head_dim)
            + model.v_head_dim * model.hidden_size
        )
        active = (
            layers * model.num_attention_heads * head
            + moe_layers * (model.num_experts_per_tok + model.n_shared_experts) * expert
            + (layers - moe_layers) * 3 * model.hidden_size * model.intermediate_size
        )
        indexers = sum(model.layer_has_indexer) + model.num_nextn_predict_layers
        return cls(
            _MS_PER_EXPERT_BYTE * stored * _BYTES_PER_WEIGHT[model.expert_format] / ranks,
            _MS_PER_TOKEN_AND_WEIGHT * active / ranks,
            _MS_PER_INDEXER_PRODUCT * indexers * model.index_n_heads * model.index_head_dim,
            bucket_tokens,
            ranks,
        )

    def step_ms(self, spans: Iterable[tuple[int, int]]) -> float:
        """`spans` holds each request's first position and number of tokens."""
        tokens = positions = 0.0
        for start, count in spans:
            tokens += count
            positions += count * (start + count / 2)
        padded = next((size for size in self.bucket_tokens if size >= tokens), tokens)
        indexer_ms = self.ms_per_token_and_position * positions
        if padded > MAX_UNSPLIT_TOKENS:
            indexer_ms /= self.ranks
        return self.fixed_ms + self.ms_per_token * padded + indexer_ms
