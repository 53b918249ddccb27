"""Every weight of the model: its checkpoint name, shape and split, and how a rank packs it.

Nothing here reads data. A `WeightSource` supplies the tensors, and `store.py` keeps the results.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from glm_jax._src.core.model_config import ModelConfig
from glm_jax._src.ops.fp8_matrix import Fp8Matrix, pack_matrix
from glm_jax._src.ops.linear import interleave_rows
from glm_jax._src.ops.moe.packing import pack_experts, pack_shared_expert
from glm_jax._src.ops.moe.stored import StoredExperts
from glm_jax._src.weights.source import Split, WeightSource


class Vector(NamedTuple):
    """Whole on every rank, in float32. `name` is the tensor's."""

    name: str
    size: int

    def read(self, source: WeightSource) -> jax.Array:
        return source.vector(self.name, self.size)


class Matrix(NamedTuple):
    """[out, in], in the activation dtype. `name` is the module's, without `.weight`."""

    name: str
    shape: tuple[int, int]
    split: Split = None
    # Whether the kernel that reads it takes FP8 too.
    may_be_fp8: bool = False
    # Whether that kernel has a scale only for each block of rows.
    by_block: bool = False
    # Whether only `--dense-weight-dtype fp8` has it in FP8, whatever the checkpoint stores.
    only_if_forced: bool = False

    def read(self, source: WeightSource) -> Any:
        if self.may_be_fp8 and (source.dense_dtype == "fp8" or not self.only_if_forced):
            return source.projection(self.name, self.shape, self.split, self.by_block)
        return source.matrix(self.name, self.shape, self.split)


class ExpertMatrices(NamedTuple):
    """`{block}.experts.E.{projection}` for each of `num_experts` experts, still quantized."""

    block: str
    projection: str
    num_experts: int
    shape: tuple[int, int]
    split: Split

    def read(self, source: WeightSource) -> StoredExperts:
        scoped = source.scope(self.block)
        return scoped.experts(self.projection, self.num_experts, self.shape, self.split)


Weight = Vector | Matrix | ExpertMatrices
Arrays = dict[str, jax.Array]


def _as_read(config: ModelConfig, **tensors: jax.Array) -> Arrays:
    return tensors


class Group(NamedTuple):
    """Tensors that are read together, and packed into the arrays that one module computes with."""

    # The module that owns the arrays, such as "model.layers.3.self_attn".
    module: str
    weights: Mapping[str, Weight]
    # Takes the config, and one rank's slice of each weight by keyword. It names its results.
    pack: Callable[..., Arrays] = _as_read
    # (vector, matrices) that `pack` multiplies. Apart from these, it only moves values about.
    folds: tuple[tuple[str, tuple[str, ...]], ...] = ()

    @property
    def first_weight(self) -> Weight:
        """Tells the group from all others."""
        return next(iter(self.weights.values()))

    @property
    def has_experts(self) -> bool:
        """If so, `pack` treats each expert on its own, and may be given any run of them."""
        return any(isinstance(weight, ExpertMatrices) for weight in self.weights.values())

    def read(self, source: WeightSource) -> dict[str, Any]:
        return {key: weight.read(source) for key, weight in self.weights.items()}


def layer_name(number: int) -> str:
    """The MTP layer's number is `num_hidden_layers`."""
    return f"model.layers.{number}"


def model_groups(config: ModelConfig, *, has_mtp: bool) -> list[Group]:
    """The whole model."""
    groups = [embedding_group(config), *head_groups(config)]
    for number in range(config.num_hidden_layers + has_mtp):
        groups += layer_groups(config, number)
    return groups


def embedding_group(config: ModelConfig) -> Group:
    name, shape = "model.embed_tokens", (config.vocab_size, config.hidden_size)
    return Group(name, {"embedding": Matrix(name, shape, split=0)})


def head_groups(config: ModelConfig) -> list[Group]:
    shape = (config.vocab_size, config.hidden_size)
    return [
        Group("model", {"final_norm": Vector("model.norm.weight", config.hidden_size)}),
        Group("lm_head", {"head": Matrix("lm_head", shape, split=0)}),
    ]


def layer_groups(config: ModelConfig, number: int) -> Iterator[Group]:
    layer, hidden = layer_name(number), config.hidden_size
    is_mtp = number == config.num_hidden_layers
    yield Group(
        layer,
        {
            "attention_norm": Vector(f"{layer}.input_layernorm.weight", hidden),
            "mlp_norm": Vector(f"{layer}.post_attention_layernorm.weight", hidden),
        },
    )
    has_indexer = is_mtp or config.layer_has_indexer[number]
    yield from attention_groups(config, f"{layer}.self_attn", has_indexer)
    is_moe = is_mtp or config.layer_is_moe[number]
    yield from (moe_groups if is_moe else dense_mlp_groups)(config, f"{layer}.mlp")
    if is_mtp:
        yield Group(
            layer,
            {
                "enorm": Vector(f"{layer}.enorm.weight", hidden),
                "hnorm": Vector(f"{layer}.hnorm.weight", hidden),
                "eh_proj": Matrix(f"{layer}.eh_proj", (hidden, 2 * hidden), split=0),
                "shared_head_norm": Vector(f"{layer}.shared_head.norm.weight", hidden),
            },
        )


def attention_groups(config: ModelConfig, block: str, has_indexer: bool) -> list[Group]:
    """Heads are split over the ranks. The down projections and the indexer are whole on each."""
    hidden, heads = config.hidden_size, config.num_attention_heads
    query_rank, latent = config.q_lora_rank, config.kv_lora_rank
    nope, rope, value = config.qk_nope_head_dim, config.qk_rope_head_dim, config.v_head_dim
    projection = functools.partial(Matrix, may_be_fp8=True)
    # No checkpoint quantizes the indexer's head weights, and these form one matrix with them.
    down = functools.partial(projection, only_if_forced=has_indexer)
    weights: dict[str, Weight] = {
        "q_a": down(f"{block}.q_a_proj", (query_rank, hidden)),
        "q_a_norm": Vector(f"{block}.q_a_layernorm.weight", query_rank),
        "q_b": projection(f"{block}.q_b_proj", (heads * (nope + rope), query_rank), split=0),
        "kv_a": down(f"{block}.kv_a_proj_with_mqa", (latent + rope, hidden)),
        "kv_a_norm": Vector(f"{block}.kv_a_layernorm.weight", latent),
        "kv_b": Matrix(f"{block}.kv_b_proj", (heads * (nope + value), latent), split=0),
        "o": projection(f"{block}.o_proj", (hidden, heads * value), split=1),
    }
    if has_indexer:
        index_heads, width = config.index_n_heads, config.index_head_dim
        weights |= {
            "index_q": projection(f"{block}.indexer.wq_b", (index_heads * width, query_rank)),
            "index_k": down(f"{block}.indexer.wk", (width, hidden)),
            "index_weights": down(f"{block}.indexer.weights_proj", (index_heads, hidden)),
            "index_k_gain": Vector(f"{block}.indexer.k_norm.weight", width),
            "index_k_bias": Vector(f"{block}.indexer.k_norm.bias", width),
        }
    folds = (("q_a_norm", ("q_b", "index_q") if has_indexer else ("q_b",)),)
    return [Group(block, weights, _pack_attention, folds)]


def dense_mlp_groups(config: ModelConfig, block: str) -> list[Group]:
    weights = _mlp_weights(block, config.hidden_size, config.intermediate_size, by_block=False)
    return [Group(block, weights, _pack_dense_mlp)]


def moe_groups(config: ModelConfig, block: str) -> list[Group]:
    """Every rank has the whole router, and a slice of the width of every expert."""
    hidden, width, count = config.hidden_size, config.moe_intermediate_size, config.n_routed_experts
    router: dict[str, Weight] = {
        "router_weight": Matrix(f"{block}.gate", (count, hidden)),
        "router_bias": Vector(f"{block}.gate.e_score_correction_bias", count),
    }
    routed = {
        "gate": ExpertMatrices(block, "gate_proj", count, (width, hidden), split=0),
        "up": ExpertMatrices(block, "up_proj", count, (width, hidden), split=0),
        "down": ExpertMatrices(block, "down_proj", count, (hidden, width), split=1),
    }
    shared_width = width * config.n_shared_experts
    shared = _mlp_weights(f"{block}.shared_experts", hidden, shared_width, by_block=True)
    return [
        Group(block, router),
        Group(block, routed, _pack_routed_experts),
        Group(block, shared, _pack_shared_expert),
    ]


def _mlp_weights(block: str, hidden: int, width: int, *, by_block: bool) -> dict[str, Weight]:
    projection = functools.partial(Matrix, may_be_fp8=True, by_block=by_block)
    return {
        "gate": projection(f"{block}.gate_proj", (width, hidden), split=0),
        "up": projection(f"{block}.up_proj", (width, hidden), split=0),
        "down": projection(f"{block}.down_proj", (hidden, width), split=1),
    }


def _pack_attention(config: ModelConfig, **tensors: Any) -> Arrays:
    """The fields of `AttentionWeights`."""

    def join(*keys: str) -> Any:
        parts = _in_one_format([tensors[key] for key in keys if key in tensors])
        return jax.tree.map(lambda *arrays: jnp.concatenate(arrays), *parts)

    kv_b, head_rows = tensors["kv_b"], config.qk_nope_head_dim + config.v_head_dim
    query_up, gains = join("q_b", "index_q"), tensors["q_a_norm"]
    if isinstance(query_up, Fp8Matrix):
        queries = {"query_up": pack_matrix(query_up), "query_gains": gains.astype(kv_b.dtype)}
    else:
        queries = {"query_up": (query_up * gains).astype(kv_b.dtype)}
    return {
        "down": pack_matrix(join("q_a", "kv_a", "index_k", "index_weights")),
        **queries,
        "kv_up": kv_b.reshape(-1, head_rows, config.kv_lora_rank),
        "output": pack_matrix(tensors["o"]),
        "norms": join("kv_a_norm", "index_k_gain", "index_k_bias"),
    }


def _pack_dense_mlp(config: ModelConfig, gate: Any, up: Any, down: Any) -> Arrays:
    gate_up = jax.tree.map(interleave_rows, *_in_one_format([gate, up]))
    return {"mlp_gate_up": pack_matrix(gate_up), "mlp_down": pack_matrix(down)}


def _in_one_format(parts: list[Any]) -> list[Any]:
    """Parts that one kernel reads stay in FP8 only if all of them are."""
    plain = [part for part in parts if not isinstance(part, Fp8Matrix)]
    if not plain:
        return parts
    return [p.widened().astype(plain[0].dtype) if isinstance(p, Fp8Matrix) else p for p in parts]


def _pack_routed_experts(
    config: ModelConfig, gate: StoredExperts, up: StoredExperts, down: StoredExperts
) -> Arrays:
    packed = pack_experts(gate, up, down)
    return {f"expert_{name}": array for name, array in packed._asdict().items()}


def _pack_shared_expert(config: ModelConfig, gate: Any, up: Any, down: Any) -> Arrays:
    packed = pack_shared_expert(*_in_one_format([gate, up, down]))
    return {"shared_gate_up": packed.gate_up, "shared_down": packed.down}
