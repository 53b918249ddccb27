"""NVFP4 experts against Humming, set up as vLLM sets it up.

Our time includes grouping the routes by expert. Humming is handed its routes already sorted, and is
also timed without the activation between its two GEMMs.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from glm_jax._src.ops.kernels import PORTABLE, Kernels
from op_races import expert_workload as workload
from op_races import harness

CALLS = 48


def race() -> list[harness.Row]:
    return race_at(harness.TOKENS, CALLS, {"ours": PORTABLE})


def race_at(sizes: Sequence[int], count: int, sets: Mapping[str, Kernels]) -> list[harness.Row]:
    """Times `count` calls at each number of tokens, with each set of our kernels."""
    torch = harness.import_peer("torch", "torch")
    harness.import_peer("humming", "humming-kernels")
    from humming import ops

    layers = workload.make_layers()
    peers = [(_Gemm(*layer.stored[:2]), _Gemm(layer.stored[2])) for layer in layers]

    def activate(gate_up: Any) -> Any:
        silu = "__fdividef(a, 1.f + __expf(-a)) * b"
        options = {"activation_type": "binary_split", "activation_impl": silu, "use_pdl": True}
        return ops.process_input(gate_up, **options)[0]

    def whole(layer: int, x: Any, first: dict, second: dict, hidden: Any) -> Any:
        gate_up, down = peers[layer]
        return down.layer(activate(gate_up.layer(x, **first)), **second)

    def gemms_only(layer: int, x: Any, first: dict, second: dict, hidden: Any) -> None:
        gate_up, down = peers[layer]
        gate_up.layer(x, **first)
        down.layer(hidden, **second)

    rows = []
    for tokens in sizes:
        calls, arguments = workload.make_calls(tokens, count), []
        for call in calls:
            x, ids = torch.from_dlpack(call.x), torch.from_dlpack(call.ids).long()
            gate_up, down = peers[call.layer]
            hidden = torch.randn(ids.numel(), workload.WIDTH, dtype=x.dtype, device=x.device)
            first, second = gate_up.options(ids, workload.TOP_K), down.options(ids, 1)
            arguments.append((call.layer, x, first, second, hidden))
        x, ids = (np.asarray(array)[:4] for array in calls[0][:2])
        out = whole(*arguments[0]).view(tokens, workload.TOP_K, -1)[:4].float().cpu()
        harness.check_close("Humming", out, workload.plain_jax(x, ids, layers[0].stored), 0.02)
        rows.append(
            {
                "tokens": tokens,
                "distinct_experts": workload.distinct_experts(calls),
                **{
                    f"{name}_us": workload.time_kernel(kernels.routed_experts, layers, calls)
                    for name, kernels in sets.items()
                },
                "peer": "Humming",
                "peer_us": harness.time_torch(whole, arguments),
                "peer_gemms_only_us": harness.time_torch(gemms_only, arguments),
            }
        )
    return rows


class _Gemm:
    """Matrices with equal global scales, stacked into one of Humming's layers."""

    def __init__(self, *matrices: workload.Matrix) -> None:
        import torch
        from humming.layer import HummingLayer

        def stacked(part: int) -> Any:
            parts = [matrix[part].view(jnp.uint8) for matrix in matrices]
            return torch.cat([torch.from_dlpack(one.block_until_ready()) for one in parts], dim=1)

        codes = stacked(0)
        self.layer = HummingLayer(
            shape_n=codes.shape[1],
            shape_k=2 * codes.shape[2],
            num_experts=len(codes),
            weight_config={"quant_method": "modelopt", "quant_algo": "nvfp4"},
            torch_dtype=torch.bfloat16,
        ).cuda()
        self.layer.load_from_tensors(
            {
                "weight": codes,
                "weight_scale": stacked(1).view(torch.float8_e4m3fn),
                "weight_scale_2": torch.from_dlpack(matrices[0][2]).view_as(
                    self.layer.weight_scale_2
                ),
            }
        )
        self.layer.transform()

    def options(self, ids: Any, top_k: int) -> dict[str, Any]:
        """Humming's own tuning for this many routes, and the routes sorted into its tiles."""
        from humming.testing.data import generate_moe_tensors
        from humming.tune import get_heuristics_config

        table = get_heuristics_config(self.layer.humming_config, gemm_type="indexed")
        tuning = next(config for low, high, config in table if low < ids.numel() <= high)
        *_, sorted_ids, expert_ids, padded = generate_moe_tensors(
            ids, workload.EXPERTS, "indexed", tuning["block_shape"][0]
        )
        return {
            "sorted_ids": sorted_ids,
            "expert_ids": expert_ids,
            "num_tokens_padded": padded,
            "top_k": top_k,
            "valid_shape_m": ids.numel(),
            "compute_config": json.dumps({"gemm_type": "indexed"}),
            "tuning_config": json.dumps(tuning),
        }
