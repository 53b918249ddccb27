import jax
import numpy as np

from glm_jax._src.ops.attention.rope import rope_angles


def test_angles_stay_accurate_at_a_million_positions():
    positions = np.array([0, 1, 3000, 999_999, 1_048_575], np.int32)
    frequencies = 1 / np.float32(8e6 ** (np.arange(32) / 32))
    exact = positions[:, None] * frequencies.astype(np.float64)
    angles = np.float64(jax.jit(lambda p: rope_angles(p, 64, 8e6))(positions))
    assert np.abs(np.exp(1j * angles) - np.exp(1j * exact)).max() < 1e-6
