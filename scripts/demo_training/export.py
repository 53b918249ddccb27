"""Writes trained parameters as an ordinary ModelOpt NVFP4 checkpoint."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from demo_training import model, text
from demo_training.batches import MAX_POSITIONS
from glm_jax._src.weights import writer
from glm_jax._src.weights.formats import Format


def _architecture() -> dict[str, Any]:
    layers = range(model.LAYERS)
    return {
        "architectures": ["GlmMoeDsaForCausalLM"],
        "model_type": "glm_moe_dsa",
        "dtype": "bfloat16",
        "vocab_size": model.VOCABULARY,
        "hidden_size": model.HIDDEN,
        "hidden_act": "silu",
        "rms_norm_eps": model.NORM_EPS,
        "tie_word_embeddings": False,
        "max_position_embeddings": MAX_POSITIONS,
        "num_hidden_layers": model.LAYERS,
        "num_nextn_predict_layers": 1,
        "attention_bias": False,
        "num_attention_heads": model.HEADS,
        "num_key_value_heads": model.HEADS,
        "q_lora_rank": model.QUERY_RANK,
        "kv_lora_rank": model.LATENT,
        "qk_nope_head_dim": model.NOPE,
        "qk_rope_head_dim": model.ROPE,
        "qk_head_dim": model.NOPE + model.ROPE,
        "v_head_dim": model.VALUE,
        "rope_interleave": True,
        "rope_parameters": {"rope_theta": model.ROPE_THETA, "rope_type": "default"},
        "index_n_heads": model.INDEX_HEADS,
        "index_head_dim": model.INDEX_WIDTH,
        "index_topk": model.INDEX_TOPK,
        "indexer_rope_interleave": True,
        "indexer_types": ["full" if i in model.INDEXED_LAYERS else "shared" for i in layers],
        "index_share_for_mtp_iteration": True,
        "first_k_dense_replace": model.ROUTED_LAYERS[0],
        "mlp_layer_types": ["sparse" if i in model.ROUTED_LAYERS else "dense" for i in layers],
        "intermediate_size": model.MLP_WIDTH,
        "moe_intermediate_size": model.MLP_WIDTH,
        "n_routed_experts": model.EXPERTS,
        "num_experts_per_tok": model.EXPERTS_PER_TOKEN,
        "n_shared_experts": 1,
        "scoring_func": "sigmoid",
        "topk_method": "noaux_tc",
        "n_group": 1,
        "topk_group": 1,
        "norm_topk_prob": True,
        "routed_scaling_factor": model.ROUTED_SCALE,
    }


def _tensors(params: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """As in NVIDIA's exports, only the routed experts below the MTP layer are NVFP4."""
    tensors: dict[str, np.ndarray] = {}
    for name in model.MODEL_TENSORS:
        tensors |= writer.encode_matrix(name, params[name], Format.DENSE)
    for name, (layers, _) in model.LAYER_TENSORS.items():
        for layer, value in zip(layers, params[name], strict=True):
            path = f"model.layers.{layer}.{name}"
            if layer not in model.ROUTED_LAYERS:
                path = path.replace("shared_experts.", "")
            if name.endswith("bias"):
                tensors[path] = value
            elif ".experts." in name:
                stored = Format.MODELOPT_NVFP4 if layer < model.LAYERS else Format.DENSE
                for expert, matrix in enumerate(value):
                    module = path.replace(".experts.", f".experts.{expert}.")
                    tensors |= writer.encode_matrix(module, matrix, stored)
            else:
                tensors |= writer.encode_matrix(path, value, Format.DENSE)
    return tensors


def export(folder: Path, params: Mapping[str, np.ndarray], tokenizer: Tokenizer) -> None:
    stop_ids = [tokenizer.token_to_id(token) for token in text.STOP_TOKENS]
    token_ids = {"eos_token_id": stop_ids, "pad_token_id": stop_ids[0]}
    unquantized = ["lm_head", "model.embed_tokens", "model.layers.0*", "*self_attn*", "*.mlp.gate"]
    unquantized += ["*shared_experts*", f"model.layers.{model.LAYERS}*"]
    quantization = writer.quantization_config(Format.MODELOPT_NVFP4, unquantized)
    config = _architecture() | token_ids | {"quantization_config": quantization}
    writer.write_checkpoint(folder, config, _tensors(params))

    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    (folder / "chat_template.jinja").write_text(text.TEMPLATE_PATH.read_text())
    settings = {
        "generation_config.json": {"do_sample": True, "temperature": 1.0, "top_p": 0.95}
        | token_ids,
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "eos_token": text.STOP_TOKENS[0],
            "pad_token": text.STOP_TOKENS[0],
            "model_max_length": MAX_POSITIONS,
        },
    }
    for file, content in settings.items():
        (folder / file).write_text(json.dumps(content, indent=2) + "\n")
