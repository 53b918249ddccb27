"""Small attention layers, token batches, and a float64 oracle written from the model's formulas."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from glm_jax._src.core.model_config import PAGE_SIZE, ModelConfig
from glm_jax._src.model.attention import Attention
from glm_jax._src.ops.attention.cache import TokenBatch, layer_cache_shapes
from glm_jax._src.weights import description
from glm_jax._src.weights.quantize import to_fp8_matrix
from glm_jax._src.weights.store import read_unstacked

TINY = ModelConfig(
    vocab_size=64,
    hidden_size=48,
    num_hidden_layers=1,
    num_attention_heads=4,
    q_lora_rank=24,
    kv_lora_rank=20,
    qk_nope_head_dim=12,
    qk_rope_head_dim=8,
    v_head_dim=10,
    index_n_heads=16,
    index_head_dim=16,
    index_topk=8,
    intermediate_size=64,
    moe_intermediate_size=64,
    n_routed_experts=8,
    num_experts_per_tok=2,
    n_shared_experts=1,
    max_position_embeddings=1 << 20,
    rms_norm_eps=1e-5,
    rope_theta=8e6,
    routed_scaling_factor=2.5,
    norm_topk_prob=True,
    layer_has_indexer=(True,),
    layer_is_moe=(False,),
    num_nextn_predict_layers=0,
    index_share_for_mtp_iteration=False,
    eos_token_ids=(0,),
)

# One of four ranks of the published model, as a whole model of 16 heads.
REAL_RANK = dataclasses.replace(
    TINY,
    hidden_size=6144,
    num_attention_heads=16,
    q_lora_rank=2048,
    kv_lora_rank=512,
    qk_nope_head_dim=192,
    qk_rope_head_dim=64,
    v_head_dim=256,
    index_n_heads=32,
    index_head_dim=128,
    index_topk=2048,
)


@dataclasses.dataclass
class RandomSource:
    """A `WeightSource` that draws each tensor on first use and keeps it in `tensors`."""

    dtype: np.dtype
    ranks: int = 1
    rank: int = 0
    in_fp8: bool = False
    tensors: dict = dataclasses.field(default_factory=dict)

    @property
    def dense_dtype(self):
        return "fp8" if self.in_fp8 else "bfloat16"

    def _tensor(self, name, shape, mean, deviation):
        name = name.removeprefix("self_attn.")
        if name not in self.tensors:
            noise = np.random.default_rng(list(name.encode())).standard_normal(shape, np.float32)
            self.tensors[name] = (mean + deviation * noise).astype(self.dtype)
        return self.tensors[name]

    def matrix(self, name, shape, split=None):
        whole = self._tensor(name, shape, 0, shape[1] ** -0.5)
        return jnp.asarray(
            whole if split is None else np.split(whole, self.ranks, split)[self.rank]
        )

    def projection(self, name, shape, split=None, by_block=False):
        matrix = self.matrix(name, shape, split)
        return to_fp8_matrix(matrix) if self.in_fp8 else matrix

    def vector(self, name, size):
        return jnp.asarray(self._tensor(name, size, 1, 0.3).astype(np.float32))


def make_attention(config, source, has_indexer, name="self_attn"):
    groups = description.attention_groups(config, name, has_indexer)
    return Attention(config, read_unstacked(config, groups, source))


def token_batch(runs, page_table, size=None):
    """`runs` holds (slot, first position, count); slot None and the rest to `size` are padding."""
    slots, positions = [], []
    for slot, first, count in runs:
        slots += [slot or 0] * count
        positions += [-1] * count if slot is None else range(first, first + count)
    padding = (size or len(slots)) - len(slots)
    slots, positions = np.array(slots + [0] * padding), np.array(positions + [-1] * padding)
    rows = np.where(positions < 0, -1, slot_mapping_of(page_table, slots, positions))
    return TokenBatch(*(jnp.asarray(a, jnp.int32) for a in (positions, slots, rows, page_table)))


def slot_mapping_of(page_table, slots, positions):
    return page_table[slots, positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE


def shuffled_page_table(slots, pages_each, width=None):
    """Distinct pages in random order, from page 1 on. Entries past `pages_each` name page 0."""
    table = np.zeros((slots, width or pages_each), np.int32)
    order = np.random.default_rng(0).permutation(slots * pages_each) + 1
    table[:, :pages_each] = order.reshape(slots, pages_each)
    return table


def filled_cache(config, pages, kv_dtype, byte, has_indexer=True):
    """Byte 0xFF makes every value of every format NaN."""

    def fill(shape):
        size = np.prod(shape.shape) * shape.dtype.itemsize
        return jnp.asarray(np.full(size, byte, np.uint8).view(shape.dtype).reshape(shape.shape))

    return jax.tree.map(fill, layer_cache_shapes(config, pages, kv_dtype, has_indexer))


@functools.partial(jax.jit, static_argnames=("graph", "kernels"))
def _run(graph, state, kernels, *arguments):
    return nnx.merge(graph, state)(*arguments, kernels=kernels)


def run_layer(layer, x, cache, tokens, topk_indices, kernels):
    return _run(*nnx.split(layer), kernels, x, cache, tokens, topk_indices)


def relative_error(actual, expected):
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def oracle(config, tensors, x, half_split_indexer=False):
    """Unabsorbed attention over one sequence. Returns the output and each token's positions."""
    w = {name: value.astype(np.float64) for name, value in tensors.items()}
    x = np.asarray(x, np.float64)
    count, rope, nope = len(x), config.qk_rope_head_dim, config.qk_nope_head_dim
    frequencies = config.rope_theta ** (-np.arange(0, rope, 2) / rope)
    turns = np.exp(1j * np.arange(count)[:, None, None] * frequencies)

    def rms_norm(v, eps):
        return v / np.sqrt((v * v).mean(-1, keepdims=True) + eps)

    def turn(v, half_split=False):
        first, second = np.split(v[..., :rope], 2, -1)
        if not half_split:
            first, second = v[..., 0:rope:2], v[..., 1:rope:2]
        turned = (first + 1j * second) * turns
        return np.concatenate([turned.real, turned.imag, v[..., rope:]], -1)

    eps = config.rms_norm_eps
    cq = rms_norm(x @ w["q_a_proj"].T, eps) * w["q_a_layernorm.weight"]
    q = (cq @ w["q_b_proj"].T).reshape(count, config.num_attention_heads, -1)
    c, kr = np.split(x @ w["kv_a_proj_with_mqa"].T, [config.kv_lora_rank], 1)
    c = rms_norm(c, eps) * w["kv_a_layernorm.weight"]
    k, v = np.split((c @ w["kv_b_proj"].T).reshape(*q.shape[:2], -1), [nope], 2)

    ki = x @ w["indexer.wk"].T
    ki = rms_norm(ki - ki.mean(-1, keepdims=True), 1e-6) * w["indexer.k_norm.weight"]
    ki = turn((ki + w["indexer.k_norm.bias"])[:, None], half_split_indexer)[:, 0]
    qi = (cq @ w["indexer.wq_b"].T).reshape(count, config.index_n_heads, -1)
    hits = np.maximum(turn(qi, half_split_indexer) @ ki.T, 0)
    index = np.einsum("th,ths->ts", x @ w["indexer.weights_proj"].T, hits)
    chosen = [
        np.sort(np.argsort(-index[t, : t + 1], kind="stable")[: config.index_topk])
        for t in range(count)
    ]

    qr, kr = turn(q[..., nope:]), turn(kr[:, None])[:, 0]
    heads = np.empty_like(v)
    for t, s in enumerate(chosen):
        scores = np.einsum("hd,shd->hs", q[t, :, :nope], k[s]) + qr[t] @ kr[s].T
        weights = np.exp(scores / np.sqrt(nope + rope))
        heads[t] = np.einsum("hs,shd->hd", weights / weights.sum(1, keepdims=True), v[s])
    return heads.reshape(count, -1) @ w["o_proj"].T, chosen
