"""Seeded checkpoints, written as their publishers write them.

    folder = make_checkpoint(tmp_path)                          # BF16, TINY sizes
    folder = make_checkpoint(tmp_path, "modelopt-nvfp4", mtp=True, index_topk=8)
    folder = make_checkpoint(tmp_path, "modelopt-nvfp4", **KERNEL_SIZES)

Every value comes from raw PCG64 bits and exactly rounded arithmetic. numpy promises both across
versions, which it does not for its distributions, so stored reference values stay valid.
"""

import json
import math
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np
import safetensors.numpy

from glm_jax._src.weights import writer
from glm_jax._src.weights.formats import Format
from glm_jax._src.weights.shards import Checkpoint
from tests.support import tiny_tokenizer

TINY = {
    "architectures": ["GlmMoeDsaForCausalLM"],
    "model_type": "glm_moe_dsa",
    "dtype": "bfloat16",
    "vocab_size": 320,  # More rows than the tokenizer has ids, as in the published models.
    "hidden_size": 128,
    "num_hidden_layers": 4,
    "num_nextn_predict_layers": 0,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
    "hidden_act": "silu",
    "attention_bias": False,
    "tie_word_embeddings": False,
    "num_attention_heads": 8,
    "q_lora_rank": 64,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 16,
    "v_head_dim": 32,
    "rope_interleave": True,
    "rope_parameters": {"rope_theta": 10000, "rope_type": "default"},
    "index_n_heads": 16,  # With few heads, ReLU leaves many scores tied at exactly zero.
    "index_head_dim": 32,
    "index_topk": 32,
    "indexer_rope_interleave": True,
    "index_share_for_mtp_iteration": True,
    "first_k_dense_replace": 1,
    "intermediate_size": 256,
    "moe_intermediate_size": 256,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "n_shared_experts": 1,
    "n_group": 1,
    "topk_group": 1,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "eos_token_id": tiny_tokenizer.EOS_IDS,
    "pad_token_id": tiny_tokenizer.EOS_IDS[0],
}

# The published head sizes, which the CUDA kernels need.
KERNEL_SIZES = {
    "hidden_size": 256,
    "q_lora_rank": 128,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 192,
    "qk_rope_head_dim": 64,
    "v_head_dim": 256,
    "index_n_heads": 32,
    "index_head_dim": 128,
}

_FP4, _CT_FP4 = Format.MODELOPT_NVFP4, Format.COMPRESSED_TENSORS_NVFP4
_PARTS = ("experts", "shared", "dense", "attention", "mtp")

# How each published checkpoint stores each part of the model. Parts not named are BF16.
RECIPES = {
    "bf16": {},
    "fp8-block": dict.fromkeys(_PARTS, Format.FP8_BLOCK),  # Z.ai
    "fp8-tensor": dict.fromkeys(_PARTS[:4], Format.FP8_TENSOR),  # ModelOpt
    "modelopt-nvfp4": {"experts": _FP4},  # NVIDIA's GLM-5.1 and 5.2
    # The shared experts of NVIDIA's GLM-5 with the dense layers of its GLM-5.3
    "modelopt-mixed": {"experts": _FP4, "shared": _FP4, "dense": Format.FP8_TENSOR},
    "compressed-nvfp4": {"experts": _CT_FP4},  # Red Hat's GLM-5.3
    # Red Hat's GLM-5.2
    "compressed-mixed": {"experts": _CT_FP4, "shared": _CT_FP4, "attention": Format.FP8_BLOCK},
}

# Larger matrices are drawn in their stored form, since quantizing them would take minutes.
_LARGE = 1 << 21


def make_checkpoint(folder, recipe="bf16", *, seed=0, mtp=False, edit=None, **sizes):
    """Writes a checkpoint with its tokenizer and returns the folder.

    `sizes` replace keys of the config. `edit(config, tensors)` may change both before writing.
    """
    folder = Path(folder)
    config = make_config(recipe, mtp=mtp, **sizes)
    tensors = make_tensors(config, recipe, seed)
    if edit is not None:
        edit(config, tensors)
    total = sum(tensor.nbytes for tensor in tensors.values())
    writer.write_checkpoint(folder, config, tensors, shard_bytes=total * 2 // 5)
    tiny_tokenizer.write(folder)
    generation = {key: config[key] for key in ("eos_token_id", "pad_token_id") if key in config}
    (folder / "generation_config.json").write_text(json.dumps(generation))
    return folder


def move_mtp_layer_out_of_the_index(folder):
    """As publishers do who add the layer to a quantized model afterwards."""
    checkpoint, config = Checkpoint(folder), json.loads((folder / "config.json").read_text())
    tensors = {name: checkpoint.read(name) for name in checkpoint.names_under("")}
    layer = checkpoint.names_under(f"model.layers.{config['num_hidden_layers']}")
    safetensors.numpy.save_file({n: tensors.pop(n) for n in layer}, folder / "mtp.safetensors")
    total = sum(tensor.nbytes for tensor in tensors.values())
    writer.write_checkpoint(folder, config, tensors, shard_bytes=total * 2 // 5)


def make_config(recipe="bf16", *, mtp=False, **sizes):
    config = {**TINY, "num_nextn_predict_layers": int(mtp), **sizes}
    layers = config["num_hidden_layers"]
    config.setdefault("indexer_types", [("full", "shared")[i % 2] for i in range(layers)])
    config["num_key_value_heads"] = config["num_attention_heads"]
    if formats := RECIPES[recipe]:
        patterns = {
            "shared": ["*.mlp.shared_experts*"],
            "dense": [f"model.layers.{i}.mlp*" for i in range(config["first_k_dense_replace"])],
            "attention": ["*.self_attn*"],
            "mtp": [f"model.layers.{layers}.*"],
        }
        ignore = [p for part in patterns if part not in formats for p in patterns[part]]
        quantization = writer.quantization_config(formats["experts"], ["lm_head", *ignore])
        config["quantization_config"] = quantization
    return config


def make_tensors(config, recipe="bf16", seed=0):
    def make(entry):
        name, shape, part = entry
        bits = np.random.PCG64([seed, zlib.crc32(name.encode())])
        if len(shape) == 1:
            return {name: _draw_vector(bits, name, shape[0])}
        return _draw_matrix(bits, name, shape, RECIPES[recipe].get(part, Format.DENSE))

    with ThreadPoolExecutor(8 if config["hidden_size"] > 1024 else 1) as pool:
        return {k: v for part in pool.map(make, layout(config)) for k, v in part.items()}


def make_prompt(length, seed=0):
    """Random token ids, none of them special."""
    return _bytes(np.random.PCG64([seed, length]), length).tolist()


def layout(config):
    """Yields (name, shape, part): tensor names for vectors, module names for matrices."""
    hidden, layers = config["hidden_size"], config["num_hidden_layers"]
    yield "model.embed_tokens", (config["vocab_size"], hidden), None
    for layer in range(layers + config["num_nextn_predict_layers"]):
        for name, shape, part in _layer_layout(config, layer):
            part = "mtp" if part and layer == layers else part
            yield f"model.layers.{layer}.{name}", shape, part
    yield "model.norm.weight", (hidden,), None
    yield "lm_head", (config["vocab_size"], hidden), None


def _layer_layout(config, layer):
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    q_rank, kv_rank = config["q_lora_rank"], config["kv_lora_rank"]
    nope, rope, value = (config[f"{k}_head_dim"] for k in ("qk_nope", "qk_rope", "v"))
    is_mtp = layer == config["num_hidden_layers"]

    yield "input_layernorm.weight", (hidden,), None
    yield "post_attention_layernorm.weight", (hidden,), None
    yield "self_attn.q_a_proj", (q_rank, hidden), "attention"
    yield "self_attn.q_a_layernorm.weight", (q_rank,), None
    yield "self_attn.q_b_proj", (heads * (nope + rope), q_rank), "attention"
    yield "self_attn.kv_a_proj_with_mqa", (kv_rank + rope, hidden), "attention"
    yield "self_attn.kv_a_layernorm.weight", (kv_rank,), None
    yield "self_attn.kv_b_proj", (heads * (nope + value), kv_rank), "attention"
    yield "self_attn.o_proj", (hidden, heads * value), "attention"
    if is_mtp or not config.get("indexer_types") or config["indexer_types"][layer] == "full":
        index_heads, index_dim = config["index_n_heads"], config["index_head_dim"]
        yield "self_attn.indexer.wq_b", (index_heads * index_dim, q_rank), "attention"
        yield "self_attn.indexer.wk", (index_dim, hidden), "attention"
        yield "self_attn.indexer.weights_proj", (index_heads, hidden), None
        yield "self_attn.indexer.k_norm.weight", (index_dim,), None
        yield "self_attn.indexer.k_norm.bias", (index_dim,), None

    def mlp(prefix, width, part):
        yield f"{prefix}.gate_proj", (width, hidden), part
        yield f"{prefix}.up_proj", (width, hidden), part
        yield f"{prefix}.down_proj", (hidden, width), part

    if layer < config["first_k_dense_replace"]:
        yield from mlp("mlp", config["intermediate_size"], "dense")
    else:
        experts, width = config["n_routed_experts"], config["moe_intermediate_size"]
        yield "mlp.gate", (experts, hidden), None
        yield "mlp.gate.e_score_correction_bias", (experts,), None
        yield from mlp("mlp.shared_experts", width * config["n_shared_experts"], "shared")
        for expert in range(experts):
            yield from mlp(f"mlp.experts.{expert}", width, "experts")
    if is_mtp:
        for norm in ("enorm", "hnorm", "shared_head.norm"):
            yield f"{norm}.weight", (hidden,), None
        yield "eh_proj", (hidden, 2 * hidden), None


def _bytes(bits, count):
    return bits.random_raw(-(-count // 8)).astype("<u8", copy=False).view(np.uint8)[:count]


def _uniform(bits, shape, low, high):
    steps = _bytes(bits, 2 * math.prod(shape)).view("<u2").reshape(shape)
    return (low + steps * ((high - low) / 65535)).astype(np.float32)


def _draw_vector(bits, name, length):
    if name.endswith("e_score_correction_bias"):
        return _uniform(bits, (length,), -0.1, 0.1)
    low, high = (-0.3, 0.3) if name.endswith("bias") else (0.5, 1.5)
    return _uniform(bits, (length,), low, high).astype(ml_dtypes.bfloat16)


def _draw_matrix(bits, name, shape, format):
    rows, columns = shape
    deviation = 1.0 if name == "model.embed_tokens" else 1 / math.sqrt(columns)
    # No two matrices share a scale, so a loader that mixes scales up cannot pass.
    deviation *= float(_uniform(bits, (1,), 0.7, 1.3)[0])
    if name.endswith("down_proj") and ".experts." in name:
        deviation *= 0.5  # The routed scaling factor would let the experts drown out attention.

    if rows * columns >= _LARGE and format is Format.DENSE:
        levels = ((np.arange(256) - 127.5) * (deviation / 74)).astype(np.float32)
        levels = levels.astype(ml_dtypes.bfloat16).view(np.uint16)
        values = np.empty(shape, np.uint16)
        for start in range(0, rows, 64):
            band = values[start : start + 64]
            levels.take(_bytes(bits, band.size).reshape(band.shape), out=band, mode="wrap")
        return {f"{name}.weight": values.view(ml_dtypes.bfloat16)}
    if rows * columns >= _LARGE and format.is_nvfp4:
        packed = _bytes(bits, rows * columns // 2).reshape(rows, -1)
        scales = 0x68 + (_bytes(bits, rows * columns // 16) & 15)  # E4M3 from 64 to 240
        scales = scales.reshape(rows, -1).view(ml_dtypes.float8_e4m3fn)
        return writer.nvfp4_tensors(name, packed, scales, deviation / 430, format)

    matrix = (_uniform(bits, shape, -1, 1) + _uniform(bits, shape, -1, 1)) * np.float32(1.22)
    gains = _uniform(bits, (-(-rows // 64), -(-columns // 64)), 0.6, 1.3)  # Block scales differ.
    matrix *= gains.repeat(64, axis=0).repeat(64, axis=1)[:rows, :columns] * np.float32(deviation)
    return writer.encode_matrix(name, matrix, format)
