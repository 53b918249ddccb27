"""Remakes the transformers results that the parity tests compare with.

    pip install torch transformers nvidia-modelopt compressed-tensors ml-dtypes
    python -m scripts.make_references [CASE ...]

ModelOpt and compressed-tensors decode the quantized weights. Takes about a minute on two cores.
"""

import argparse
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.quantization import preset_name_to_scheme
from compressed_tensors.quantization.lifecycle.forward import dequantize
from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor
from transformers import GlmMoeDsaForCausalLM
from transformers.models.glm_moe_dsa import modeling_glm_moe_dsa as modeling

from tests.support import oracle, references, tiny_tokenizer
from tests.support.checkpoints import make_prompt


def decode_with_producer(parts: dict[str, torch.Tensor]) -> torch.Tensor:
    weight = parts.get("weight", parts.get("weight_packed"))
    if "weight_packed" in parts:
        decoded = dequantize(
            unpack_fp4_from_uint8(weight, len(weight), 2 * weight.shape[1], torch.float32),
            parts["weight_scale"].float(),
            args=preset_name_to_scheme("NVFP4", ["Linear"]).weights,
            global_scale=parts["weight_global_scale"],
            dtype=torch.float32,
        )
    elif weight.dtype == torch.uint8:
        shape = torch.Size([len(weight), 2 * weight.shape[1]])
        decoded = NVFP4QTensor(shape, torch.float32, weight).dequantize(
            scale=parts["weight_scale"], double_scale=parts["weight_scale_2"], block_sizes={-1: 16}
        )
    elif weight.dtype == torch.float8_e4m3fn:
        blocks = {-1: 128, -2: 128} if "weight_scale_inv" in parts else None
        scale = parts["weight_scale_inv" if blocks else "weight_scale"]
        quantized = FP8QTensor(weight.shape, torch.float32, weight.float())
        decoded = quantized.dequantize(scale=scale, block_sizes=blocks)
    else:
        decoded = weight.float()
    # The GPU test runs without these libraries, on the oracle's own decoder.
    torch.testing.assert_close(oracle.decode_matrix(parts), decoded, rtol=1e-6, atol=0)
    return decoded


def run_sequence(model: GlmMoeDsaForCausalLM, runs: tuple[int, ...], seed: int) -> oracle.Sequence:
    sequence = oracle.Sequence(model)
    for index, length in enumerate(runs):
        if index % 2 == 0:
            sequence.extend(make_prompt(length, seed))
            continue
        for _ in range(length):
            sequence.extend([sequence.next_logprobs[: tiny_tokenizer.VOCAB_SIZE].argmax()])
    return sequence


def first_selection(model: GlmMoeDsaForCausalLM, tokens: np.ndarray) -> np.ndarray:
    seen = []
    indexer = model.model.layers[0].self_attn.indexer
    with indexer.register_forward_hook(lambda _, __, topk_indices: seen.append(topk_indices)):
        oracle.logprobs(model, tokens)
    return np.sort(seen[0][0].numpy())


def last_routes(model: GlmMoeDsaForCausalLM, tokens: np.ndarray) -> np.ndarray:
    seen = []
    experts = model.model.layers[-1].mlp.experts
    with experts.register_forward_pre_hook(lambda _, arguments: seen.append(arguments[1])):
        oracle.logprobs(model, tokens)
    return np.sort(seen[0].numpy()).astype(np.int16)


def half_split_selection(model: GlmMoeDsaForCausalLM, tokens: np.ndarray) -> np.ndarray:
    """What an indexer ported from DeepSeek-V3.2 selects: it pairs dimension j with j + half."""
    rotate = modeling.apply_rotary_pos_emb_interleave

    def rotate_halves(q, k, *args, **kwargs):
        q, k = (torch.stack(x.chunk(2, -1), -1).flatten(-2) for x in (q, k))
        return rotate(q, k, *args, **kwargs)

    with mock.patch.object(modeling, "apply_rotary_pos_emb_interleave", rotate_halves):
        return first_selection(model, tokens)


def gradient_sketches(folder: Path, tokens: np.ndarray) -> np.ndarray:
    """Of the mean next-token loss, for each parameter in the order of their names."""
    model = GlmMoeDsaForCausalLM.from_pretrained(folder, dtype=torch.float32)
    oracle.use_config_epsilon(model)
    ids = torch.from_numpy(tokens[None]).long()
    model(ids, labels=ids).loss.backward()
    sketches = []
    for name, parameter in sorted(model.named_parameters()):
        gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        sketches.append((name, references.sketch(gradient.numpy())))
    return np.array(sketches, [("name", "U64"), ("sketch", "f4", references.SKETCH_SIZE)])


def compute(name: str, folder: Path) -> dict[str, np.ndarray]:
    case = references.CASES[name]
    references.write_case(name, folder)
    model = oracle.load(folder, decode=decode_with_producer)
    sequences = [run_sequence(model, case.runs, seed) for seed in range(case.sequences)]
    tokens = np.array([sequence.tokens for sequence in sequences], np.int32)
    float32 = np.array([sequence.logprobs for sequence in sequences], np.float32)

    if case.recipe == "bf16":  # transformers can load this one itself, which checks `oracle.load`.
        native = GlmMoeDsaForCausalLM.from_pretrained(folder, dtype=torch.float32)
        oracle.use_config_epsilon(native)
        np.testing.assert_allclose(oracle.logprobs(native, tokens[0]), float32[0], atol=1e-4)

    def in_bfloat16(fp8_cache: bool) -> np.ndarray:
        rough = oracle.load(
            folder, torch.bfloat16, fp8_cache=fp8_cache, decode=decode_with_producer
        )
        return np.array([oracle.logprobs(rough, row) for row in tokens])

    def hidden_states() -> np.ndarray:
        states = model(torch.from_numpy(tokens[:1]), output_hidden_states=True).hidden_states
        return torch.cat(states[:-1]).numpy()

    def logits() -> np.ndarray:
        every = model(torch.from_numpy(tokens[:1])).logits[0].numpy()
        return every[references.LOGIT_POSITIONS]

    extras = {
        "logits": logits,
        "gradients": lambda: gradient_sketches(folder, tokens[0]),
        "bfloat16": lambda: in_bfloat16(fp8_cache=False),
        "fp8": lambda: in_bfloat16(fp8_cache=True),
        "hidden_states": hidden_states,
        "routes": lambda: last_routes(model, tokens[0]),
        "selected": lambda: first_selection(model, tokens[0]),
        "selected_half_split": lambda: half_split_selection(model, tokens[0]),
    }
    return {
        "tokens": tokens,
        "greedy": np.repeat(np.arange(len(case.runs)) % 2 == 1, case.runs),
        "float32": float32,
        "digest": np.array(references.digest(folder)),
        **{extra: extras[extra]() for extra in case.extras},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(references.CASES))
    names = parser.parse_args().cases or list(references.CASES)
    if unknown := [name for name in names if name not in references.CASES]:
        parser.error(f"no such case: {', '.join(unknown)}")
    references.FOLDER.mkdir(exist_ok=True)
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            np.savez_compressed(references.FOLDER / f"{name}.npz", **compute(name, Path(folder)))
        print(f"wrote {name}", flush=True)


if __name__ == "__main__":
    main()
