"""The sparse attention kernel against the reference, on the same stored rows."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from glm_jax._src.ops.attention.cache import encode_rows
from glm_jax._src.ops.attention.sparse_attention import (
    sparse_attention_cuda,
    sparse_attention_reference,
)

pytestmark = pytest.mark.gpu
FORMATS = pytest.mark.parametrize("stored", [jnp.uint8, jnp.uint16], ids=["fp8", "bfloat16"])


def check(stored, heads, topk, lengths, magnitude=1.0, sharpness=2.0):
    rng = np.random.default_rng(0)
    count = -(-2 * topk // 64) * 64
    rows = rng.standard_normal((count, 576), np.float32)
    rows[:, :512] *= magnitude * 2 ** rng.uniform(-3, 1, (count, 1))
    pages = np.array(jax.jit(encode_rows, static_argnums=(1, 2))(rows, 512, stored))
    topk_indices = np.full((len(lengths), topk), -1, np.int32)
    for selected, length in zip(topk_indices, lengths, strict=True):
        selected[:length] = 1 + rng.choice(count - 1, length, replace=False)
    pages.view(np.uint8)[np.setdiff1d(np.arange(count), topk_indices)] = 0xFF  # NaN
    pages = pages.reshape(-1, 64, pages.shape[-1])
    queries = (sharpness * rng.standard_normal((len(lengths), heads, 576))).astype(jnp.bfloat16)

    sizes = {"latent_size": 512, "scale": 1 / 16}
    kernel = jax.jit(functools.partial(sparse_attention_cuda, **sizes))
    assert "glm_sparse_attention" in kernel.lower(queries, pages, topk_indices).as_text()
    actual = np.float32(kernel(queries, pages, topk_indices))
    reference = jax.jit(functools.partial(sparse_attention_reference, **sizes))
    expected = np.asarray(reference(np.float32(queries), pages, topk_indices))
    error = np.linalg.norm(actual - expected, axis=-1)
    assert (error <= 0.006 * np.linalg.norm(expected, axis=-1)).all()


@pytest.mark.emulated
@FORMATS
def test_unselected_rows_full_of_nan_stay_out_at_tile_edges(stored):
    check(stored, heads=3, topk=150, lengths=[0, 1, 63, 64, 65, 150])


@pytest.mark.emulated
@FORMATS
def test_one_run_of_several_tiles_rescales_its_sums(stored, monkeypatch):
    monkeypatch.setattr("glm_jax._src.ops.native.sm_count", lambda: 1)
    check(stored, heads=20, topk=300, lengths=[300, 129], sharpness=8)


@pytest.mark.emulated
@FORMATS
@pytest.mark.parametrize("tiles", [2, 3])
def test_runs_of_a_few_tiles_share_one_softmax(stored, tiles, monkeypatch):
    monkeypatch.setattr("glm_jax._src.ops.native.sm_count", lambda: 6)
    topk = 2 * tiles * 64 - 9
    check(stored, heads=5, topk=topk, lengths=[topk, 65, 0], sharpness=8)


@pytest.mark.emulated
def test_tiny_fp8_latents_do_not_vanish_in_half_precision():
    check(jnp.uint8, heads=16, topk=128, lengths=[128], magnitude=1e-5)


@FORMATS
@pytest.mark.parametrize(
    ("tokens", "heads"), [(4, 16), (8, 16), (12, 16), (28, 16), (300, 16), (12, 64), (5, 1)]
)
def test_real_shapes(stored, tokens, heads):
    check(stored, heads, topk=2048, lengths=[1, 2047, *[2048] * (tokens - 2)])
