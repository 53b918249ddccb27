"""Faults seen in other engines, checked on modules built from a checkpoint."""

import collections

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from glm_jax._src.core.model_config import ModelConfig
from glm_jax._src.model.execution import Execution
from glm_jax._src.model.mlp import MoE
from glm_jax._src.model.mtp import MtpLayer
from glm_jax._src.ops.attention.cache import TokenBatch, layer_cache_shapes
from glm_jax._src.ops.comm.allreduce_norm import rms_norm
from glm_jax._src.ops.kernels import REFERENCE
from glm_jax._src.weights import description, writer
from glm_jax._src.weights.checkpoint import CheckpointSource
from glm_jax._src.weights.formats import Format
from glm_jax._src.weights.shards import Checkpoint
from glm_jax._src.weights.store import read_unstacked
from tests.support.attention import make_attention
from tests.support.checkpoints import KERNEL_SIZES, make_checkpoint
from tests.support.references import load_case

E4M3 = ml_dtypes.float8_e4m3fn


def open_folder(folder):
    return ModelConfig.from_folder(folder), CheckpointSource(Checkpoint(folder), 0, 1, np.float32)


def first_page(config, count):
    """An empty cache, and one request's first tokens. Cache rows equal positions."""
    shapes = layer_cache_shapes(config, 1, "float32", has_indexer=True)
    cache = jax.tree.map(lambda like: np.zeros(like.shape, like.dtype), shapes)
    positions = np.arange(count, dtype=np.int32)
    return cache, TokenBatch(positions, 0 * positions, positions, np.zeros((1, 1), np.int32))


def test_merged_gate_and_up_keep_their_own_global_scales(tmp_path):
    def set_ones(config, tensors):
        for projection, scale in [("gate_proj", 0.5), ("up_proj", 2), ("down_proj", 1)]:
            name = f"model.layers.1.mlp.experts.0.{projection}"
            codes = np.full_like(tensors[f"{name}.weight"], 0x22)
            scales = np.ones_like(tensors[f"{name}.weight_scale"])
            tensors |= writer.nvfp4_tensors(name, codes, scales, scale, Format.MODELOPT_NVFP4)
        tensors["model.layers.1.mlp.shared_experts.down_proj.weight"][:] = 0

    sizes = {"n_routed_experts": 1, "num_experts_per_tok": 1}
    make_checkpoint(tmp_path, "modelopt-nvfp4", edit=set_ones, **sizes)
    config, source = open_folder(tmp_path)

    @jax.jit
    def run(moe, x):
        return moe(x, jnp.ones(1, bool), defer=False, kernels=REFERENCE)[0].finalize()

    x = np.full((1, config.hidden_size), 1 / config.hidden_size, np.float32)
    groups = description.moe_groups(config, "model.layers.1.mlp")
    output = run(MoE(config, read_unstacked(config, groups, source)), x)
    expected = 2.5 * config.moe_intermediate_size * jax.nn.silu(0.5) * 2
    np.testing.assert_allclose(output, expected, rtol=1e-5)


def test_merged_projection_keeps_the_scale_of_the_last_partial_fp8_block(tmp_path):
    def set_ones(config, tensors):
        name = "model.layers.0.self_attn.kv_a_proj_with_mqa"
        tensors[f"{name}.weight"] = np.ones((576, 256), E4M3)
        tensors[f"{name}.weight_scale_inv"][:] = np.arange(1, 6)[:, None]

    make_checkpoint(tmp_path, "fp8-block", edit=set_ones, num_hidden_layers=1, **KERNEL_SIZES)
    config, source = open_folder(tmp_path)
    merged = make_attention(config, source, False, "model.layers.0.self_attn").weights.down
    rows = np.asarray(merged)[config.q_lora_rank :]
    np.testing.assert_array_equal(rows, np.ones((576, 256)) + np.arange(576)[:, None] // 128)


def test_bf16_mtp_layer_loads_whether_or_not_the_config_excludes_it(tmp_path):
    def unlist(config, tensors):
        config["quantization_config"]["ignore"].remove("model.layers.4.*")

    execution = Execution("tp", 1, REFERENCE, None, False)
    mesh = Mesh(np.array(jax.devices("cpu")[:1]), ("tp",))

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=P(), out_specs=P(), check_vma=False)
    def draft_logits(mtp, head, embedded, hidden, cache, tokens):
        return mtp(embedded, hidden, cache, tokens, None, execution)[0] @ head.T

    logits = []
    for recipe, edit in [("bf16", None), ("modelopt-nvfp4", None), ("modelopt-nvfp4", unlist)]:
        config, source = open_folder(make_checkpoint(tmp_path, recipe, mtp=True, edit=edit))
        weights = collections.defaultdict(dict)
        for group in description.layer_groups(config, 4):
            weights[group.module] |= read_unstacked(config, [group], source)
        mtp = MtpLayer(config, weights)
        head = source.matrix("lm_head", (config.vocab_size, config.hidden_size))
        inputs = np.random.default_rng(0).standard_normal((2, 8, config.hidden_size), np.float32)
        logits.append(np.asarray(draft_logits(mtp, head, *inputs, *first_page(config, 8))))
    assert logits[0].std() == pytest.approx(1, abs=0.5)
    np.testing.assert_array_equal(logits[1], logits[0])
    np.testing.assert_array_equal(logits[2], logits[0])


def test_indexer_rotates_adjacent_pairs_and_not_halves(tmp_path):
    stored = load_case("rope", tmp_path)
    config, source = open_folder(tmp_path)
    (token_ids,), layer = stored["tokens"], source.scope("model.layers.0")

    @jax.jit
    def select(attention, embedding, norm, cache, tokens):
        x = rms_norm(embedding[token_ids], norm, config.rms_norm_eps)
        return attention(x, cache, tokens, None, kernels=REFERENCE)[2]

    topk_indices = select(
        make_attention(config, source, True, "model.layers.0.self_attn"),
        source.matrix("model.embed_tokens", (config.vocab_size, config.hidden_size)),
        layer.vector("input_layernorm.weight", config.hidden_size),
        *first_page(config, len(token_ids)),
    )
    topk_indices = np.sort(np.asarray(topk_indices))
    np.testing.assert_array_equal(topk_indices, stored["selected"])
    differs = (topk_indices != stored["selected_half_split"]).any(axis=1)
    assert not differs[: config.index_topk].any() and differs.mean() > 0.5
