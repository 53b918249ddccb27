"""The seeded cases whose transformers results are stored in tests/parity/reference.

`python -m scripts.make_references` remakes them. Each file holds:

    tokens      [sequences, length]  random runs, and runs of transformers' greedy choices
    greedy      [length]             which positions are greedy choices
    float32     [sequences, length]  the log-probability of each token; NaN for the first
    digest                           of the checkpoint that all this was computed on

and whatever `Case.extras` names.
"""

import hashlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tests.support.checkpoints import KERNEL_SIZES, RECIPES, make_checkpoint

FOLDER = Path(__file__).parents[1] / "parity" / "reference"
LOGIT_POSITIONS = slice(None, None, 8)
SKETCH_SIZE = 127


class Case(NamedTuple):
    recipe: str
    options: dict
    runs: tuple[int, ...] = (150, 42)  # Lengths of random and greedy runs in turn.
    sequences: int = 1
    # bfloat16, fp8: like float32, from transformers in BF16, without and with an FP8 cache.
    # hidden_states: [layers, length, hidden], the residual stream entering each layer.
    # selected, selected_half_split: [length, index_topk], layer 0's positions, sorted, -1 padded.
    # routes: [length, top_k], the experts of the last layer, sorted.
    # logits: [positions, vocab], the first sequence's at LOGIT_POSITIONS.
    # gradients: for each parameter, its name and the `sketch` of its gradient.
    extras: tuple[str, ...] = ()


def sharpen_attention(config, tensors):
    """Random attention over 2048 positions is nearly their mean, whichever are selected."""
    for name in tensors:
        if name.endswith("q_a_layernorm.weight"):
            tensors[name] = tensors[name] + tensors[name]


def reverse_top_k(config, tensors):
    """Negates every index score, so that the worst positions are selected."""
    for name in tensors:
        if name.endswith("weights_proj.weight"):
            tensors[name] = -tensors[name]


# Cases with one expert format have equal shapes, and so share compiled programs. Indexers
# alternate between full and shared, except in the FP8 cases, which share none, like GLM-5.1.
_TWO_LAYERS = {"num_hidden_layers": 2}
_ALL_FULL = {**_TWO_LAYERS, "indexer_types": None, "index_topk_freq": None}
_OPTIONS = {"fp8-block": _ALL_FULL, "fp8-tensor": _ALL_FULL}
_LONG = {**KERNEL_SIZES, **_TWO_LAYERS, "num_attention_heads": 2, "index_topk": 2048}
# A selection is two of the attention kernel's tiles.
_KERNELS = {**KERNEL_SIZES, **_TWO_LAYERS, "num_attention_heads": 4, "index_topk": 80}

CASES = {
    **{
        recipe: Case(recipe, _OPTIONS.get(recipe, _TWO_LAYERS), extras=("logits",))
        for recipe in RECIPES
    },
    "gradients": Case("bf16", _TWO_LAYERS, (192,), extras=("gradients",)),
    "bound": Case("modelopt-nvfp4", {}, (8, 24, 64, 32), 8, ("bfloat16", "fp8")),
    **{
        f"kernels-{recipe}": Case(recipe, _KERNELS, (48, 24, 96, 24), 1, ("bfloat16", "fp8"))
        for recipe in ("modelopt-nvfp4", "fp8-block")
    },
    "long": Case(
        "modelopt-nvfp4", {**_LONG, "mtp": True, "edit": sharpen_attention}, (2040, 20, 120, 20)
    ),
    "states": Case("modelopt-nvfp4", {}, (72,), extras=("hidden_states",)),
    # Wide enough for eight ranks.
    "split": Case(
        "modelopt-nvfp4",
        {**_TWO_LAYERS, "intermediate_size": 512, "moe_intermediate_size": 512},
        (283, 8, 9),
        extras=("hidden_states", "routes"),
    ),
    "rope": Case(
        "bf16", {**_TWO_LAYERS, "index_topk": 8}, (40,), extras=("selected", "selected_half_split")
    ),
}


def write_case(name, folder, **changes):
    case = CASES[name]
    return make_checkpoint(folder, case.recipe, **{**case.options, **changes})


def load_case(name, folder):
    """Writes the case's checkpoint into `folder` and returns its stored results."""
    with np.load(FOLDER / f"{name}.npz") as file:
        stored = dict(file)
    assert digest(write_case(name, folder)) == stored["digest"], (
        "the seeded checkpoint has changed: run python -m scripts.make_references"
    )
    return stored


def sketch(array):
    """A few signed sums, with every value in one of them. Any wrong value changes its sum."""
    signs = np.random.PCG64(array.size).random_raw(array.size) >> 63
    terms = np.where(signs, 1.0, -1.0) * np.ravel(array)
    return np.bincount(np.arange(array.size) % SKETCH_SIZE, terms, SKETCH_SIZE)


def digest(folder):
    """Covers the tensors' bytes in any order, since that order is the safetensors library's."""
    counts = np.zeros(256, np.int64)
    for shard in folder.glob("*.safetensors"):
        data = np.fromfile(shard, np.uint8)
        counts += np.bincount(data[8 + int(data[:8].view("<u8")[0]) :], minlength=256)
    return hashlib.sha256(counts.astype("<i8").tobytes()).hexdigest()
