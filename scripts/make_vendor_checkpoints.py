"""Remakes the small checkpoints in tests/parity/vendor, which other libraries write.

    pip install torch transformers compressed-tensors
    python -m scripts.make_vendor_checkpoints

Each folder also gets `expected.npz`: tokens, and their log-probabilities from transformers in
float32. The real tokenizer's ids are stored too, if ../shared/reference holds it.
"""

import copy
import json
import lzma
import shutil
import tempfile
import types
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.utils import calculate_qparams
from transformers import (
    FineGrainedFP8Config,
    GlmMoeDsaConfig,
    GlmMoeDsaForCausalLM,
    PreTrainedTokenizerFast,
)
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

from tests.support import oracle

TESTS = Path(__file__).resolve().parents[1] / "tests"
VENDOR = TESTS / "parity" / "vendor"
TOKENIZER = TESTS.parents[1] / "shared" / "reference" / "GLM-5.2_tokenizer.json.xz"
TOKENIZER_IDS = TESTS / "text" / "published_tokenizer_ids.json"

SIZES = {
    "vocab_size": 64,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "first_k_dense_replace": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "q_lora_rank": 16,
    "kv_lora_rank": 16,
    "qk_nope_head_dim": 8,
    "qk_rope_head_dim": 8,
    "v_head_dim": 8,
    "index_n_heads": 16,
    "index_head_dim": 16,
    "index_topk": 16,
    "intermediate_size": 32,
    "moe_intermediate_size": 32,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "max_position_embeddings": 256,
    "initializer_range": 0.15,
}


def new_model(**sizes) -> GlmMoeDsaForCausalLM:
    torch.manual_seed(0)
    return GlmMoeDsaForCausalLM(GlmMoeDsaConfig(**SIZES | sizes)).to(torch.bfloat16)


def load(folder: Path, **options) -> GlmMoeDsaForCausalLM:
    return GlmMoeDsaForCausalLM.from_pretrained(folder, dtype=torch.float32, **options)


def stacked_and_tied(folder: Path) -> GlmMoeDsaForCausalLM:
    new_model(tie_word_embeddings=True).save_pretrained(folder, save_original_format=False)
    return load(folder)


def stacked_fp8(folder: Path) -> GlmMoeDsaForCausalLM:
    """transformers quantizes a whole model only on a GPU, so its quantizer is called directly."""
    one_layer = {"num_hidden_layers": 1, "first_k_dense_replace": 0}
    model = new_model(hidden_size=128, moe_intermediate_size=128, n_routed_experts=3, **one_layer)
    settings = types.SimpleNamespace(quantization_config=FineGrainedFP8Config())
    state = model.state_dict()
    model.save_pretrained(folder)
    reference = copy.deepcopy(load(folder))
    shutil.rmtree(folder)
    for name in [name for name in state if ".experts." in name]:
        # Blocks of unequal size, so that no scale can stand in for another.
        gains = torch.rand(len(state[name]), state[name].shape[1] // 128, 1) + 0.25
        state |= Fp8Quantize(settings).convert(
            {name: state[name] * gains.repeat_interleave(128, 1)}
        )
        stored = {"weight": state[name], "weight_scale_inv": state[f"{name}_scale_inv"]}
        reference.get_parameter(name).data = Fp8Dequantize(settings).convert(stored)["weight"]
    model.config.quantization_config = settings.quantization_config
    model.save_pretrained(folder, state_dict=state, save_original_format=False)
    return reference


def fp8_by_channel(folder: Path) -> GlmMoeDsaForCausalLM:
    """As llm-compressor's FP8_DYNAMIC recipe does, this gives each expert Linear modules first."""
    new_model().save_pretrained(folder)
    config = GlmMoeDsaConfig.from_pretrained(folder)
    file = folder / "model.safetensors"
    tensors = safetensors.torch.load_file(file)
    linears = torch.nn.Module()
    for name in [name for name in tensors if "proj" in name and "weights_proj" not in name]:
        parent, (*path, last, _) = linears, name.split(".")
        for part in path:
            if not hasattr(parent, part):
                parent.add_module(part, torch.nn.Module())
            parent = getattr(parent, part)
        weight = tensors.pop(name).float()
        parent.add_module(last, torch.nn.Linear(*weight.shape[::-1], bias=False))
        getattr(parent, last).weight.data = weight
    apply_quantization_config(
        linears, QuantizationConfig(config_groups={"FP8_DYNAMIC": ["Linear"]})
    )
    for linear in linears.modules():
        if isinstance(linear, torch.nn.Linear):
            low, high = linear.weight.data.aminmax(dim=1, keepdim=True)
            scale, _ = calculate_qparams(low, high, linear.quantization_scheme.weights)
            linear.weight_scale.data = scale
    compressor = ModelCompressor.from_pretrained_model(linears)
    compressor.compress_model(linears)
    compressed = copy.deepcopy(linears.state_dict())
    compressor.update_config(folder)

    compressor.decompress_model(linears)
    decoded = {k: v for k, v in linears.state_dict().items() if k.endswith(".weight")}
    safetensors.torch.save_file(tensors | decoded, file, {"format": "pt"})
    reference = copy.deepcopy(load(folder, config=config))
    file.unlink()
    safetensors.torch.save_file(tensors | compressed, file, {"format": "pt"})
    return reference


def store_tokenizer_ids() -> None:
    """Encodes the texts that the file holds again."""
    with tempfile.NamedTemporaryFile(suffix=".json") as file:
        Path(file.name).write_bytes(lzma.decompress(TOKENIZER.read_bytes()))
        tokenizer = PreTrainedTokenizerFast(tokenizer_file=file.name)
    texts = [text for text, _ in json.loads(TOKENIZER_IDS.read_bytes())]
    lines = [json.dumps([text, tokenizer.encode(text, add_special_tokens=False)]) for text in texts]
    TOKENIZER_IDS.write_text("[\n" + ",\n".join(lines) + "\n]\n")


def main() -> None:
    tokens = np.random.default_rng(0).integers(2, SIZES["vocab_size"], 60)
    for write in (stacked_and_tied, stacked_fp8, fp8_by_channel):
        folder = VENDOR / write.__name__.replace("_", "-")
        shutil.rmtree(folder, ignore_errors=True)
        model = write(folder).eval()
        oracle.use_config_epsilon(model)
        np.savez(folder / "expected.npz", tokens=tokens, float32=oracle.logprobs(model, tokens))
        (folder / "generation_config.json").unlink()
        print(f"wrote {folder.name}", flush=True)
    if TOKENIZER.exists():
        store_tokenizer_ids()


if __name__ == "__main__":
    main()
