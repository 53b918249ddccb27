"""Writes trained parameters as an ordinary ModelOpt NVFP4 checkpoint."""

import json
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from demo_training import text
from demo_training.batches import MAX_POSITIONS
from demo_training.student import CONFIG, LAYERS
from glm_jax import GlmForCausalLM
from glm_jax._src.weights import writer
from glm_jax._src.weights.formats import Format


def _tensors(glm: GlmForCausalLM) -> dict[str, np.ndarray]:
    """As in NVIDIA's exports, only the routed experts below the MTP layer are NVFP4."""
    tensors: dict[str, np.ndarray] = {}
    state = glm.state_dict()
    for stacked, parameter in state.parameters.items():
        for name, value in parameter.as_stored(stacked, np.asarray(state[stacked])):
            quantized = ".experts." in name and not name.startswith(f"model.layers.{LAYERS}.")
            stored = Format.MODELOPT_NVFP4 if quantized else Format.DENSE
            if name.endswith("bias"):
                tensors[name] = value
            else:
                tensors |= writer.encode_matrix(name.removesuffix(".weight"), value, stored)
    return tensors


def export(folder: Path, glm: GlmForCausalLM, tokenizer: Tokenizer) -> None:
    stop_ids = [tokenizer.token_to_id(token) for token in text.STOP_TOKENS]
    token_ids = {"eos_token_id": stop_ids, "pad_token_id": stop_ids[0]}
    unquantized = ["lm_head", "model.embed_tokens", "model.layers.0*", "*self_attn*", "*.mlp.gate"]
    unquantized += ["*shared_experts*", f"model.layers.{LAYERS}*"]
    quantization = writer.quantization_config(Format.MODELOPT_NVFP4, unquantized)
    config = CONFIG | token_ids | {"quantization_config": quantization}
    writer.write_checkpoint(folder, config, _tensors(glm))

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
