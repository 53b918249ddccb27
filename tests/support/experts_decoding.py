"""The weights that a `StoredExperts` stands for."""

import ml_dtypes
import numpy as np


def decode_experts(experts):
    values = np.asarray(experts.values)
    if experts.format == "dense":
        return values.astype(np.float32)
    scales = np.asarray(experts.block_scales).astype(np.float32)
    if experts.format == "fp8":
        return values.astype(np.float32) * scales.repeat(64, axis=1).repeat(64, axis=2)
    codes = np.stack([values & 15, values >> 4], axis=-1).reshape(*values.shape[:2], -1)
    scales = scales.repeat(16, axis=2) * np.asarray(experts.global_scales)[:, None, None]
    return codes.view(ml_dtypes.float4_e2m1fn).astype(np.float32) * scales
