"""The `attend` stage's kernels against the reference, on the same stored rows."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from glm_jax._src.ops import native
from glm_jax._src.ops.attention.block import Queries
from glm_jax._src.ops.attention.cache import encode_rows
from glm_jax._src.ops.attention.sparse_attention import prefill_partial_results
from glm_jax._src.ops.kernels import HOPPER, PORTABLE, REFERENCE
from glm_jax._src.ops.layer_slice import LayerSlice
from tests.support.attention import REAL_RANK

FORMATS = pytest.mark.parametrize("stored", [jnp.uint8, jnp.uint16], ids=["fp8", "bfloat16"])


@pytest.fixture(params=["glm_prefill_attention", "glm_hopper_sparse_attention"])
def target(request):
    if "hopper" in request.param and not native.runs_hopper_kernels():
        pytest.skip("needs Hopper")
    return request.param


def set_sm_count(monkeypatch, count):
    """Decides the runs. On the emulator it also makes a block take several in turn."""
    monkeypatch.setattr(native, "sm_count", lambda: count)
    monkeypatch.setenv("GLM_JAX_EMULATED_SMS", str(count))


def random_rows(count, magnitude=1.0):
    rng = np.random.default_rng(0)
    rows = rng.standard_normal((count, 576), np.float32)
    rows[:, :512] *= magnitude * 2 ** rng.uniform(-3, 1, (count, 1))
    return rows


def check(target, stored, heads, topk, lengths, rows=None, sharpness=2.0):
    """`heads` is the shares, and the heads of each."""
    rng = np.random.default_rng(1)
    rows = random_rows(-(-2 * topk // 64) * 64) if rows is None else rows
    pages = np.array(jax.jit(encode_rows, static_argnums=(1, 2))(rows, 512, stored))
    topk_indices = np.full((len(lengths), topk), -1, np.int32)
    for selected, length in zip(topk_indices, lengths, strict=True):
        selected[:length] = np.sort(1 + rng.choice(len(rows) - 1, length, replace=False))
    pages.view(np.uint8)[np.setdiff1d(np.arange(len(rows)), topk_indices)] = 0xFF  # NaN
    pages = pages.reshape(-1, 64, pages.shape[-1])
    stack = np.stack([np.zeros_like(pages), pages])
    absorbed = rng.standard_normal((heads[0], len(lengths), heads[1], 576), np.float32)
    # The scales undo sizes that half precision could not hold.
    sizes = np.float32(2 ** rng.uniform(-20, 20, len(lengths)))
    absorbed = (absorbed * sizes[:, None, None]).astype(jnp.bfloat16)
    absorbed[:, np.equal(lengths, 0)] = np.nan
    scales = np.float32(sharpness / sizes)

    def attend(kernels, queries, stack):
        latents = LayerSlice(stack, np.int32(1))
        return kernels.attention.attend(queries, latents, topk_indices, REAL_RANK)

    attend = jax.jit(attend, static_argnums=0)
    arguments = HOPPER if "hopper" in target else PORTABLE, Queries(absorbed, scales), stack
    assert target in attend.lower(*arguments).as_text()
    actual = np.float32(attend(*arguments))
    scaled = np.nan_to_num(np.float32(absorbed)) * scales[:, None, None]
    expected = np.asarray(attend(REFERENCE, Queries(scaled, None), stack))
    error = np.linalg.norm(actual - expected, axis=-1)
    assert (error <= 0.006 * np.linalg.norm(expected, axis=-1)).all()
    np.testing.assert_array_equal(np.float32(attend(*arguments)), actual)


@pytest.mark.gpu
@pytest.mark.emulated
@FORMATS
def test_unselected_rows_full_of_nan_stay_out_at_tile_edges(target, stored):
    check(target, stored, heads=(1, 3), topk=150, lengths=[0, 1, 63, 64, 65, 150])


@pytest.mark.gpu
@pytest.mark.emulated
@FORMATS
def test_growing_logits_rescale_the_sums(target, stored, monkeypatch):
    set_sm_count(monkeypatch, 1)
    rows = random_rows(640)
    rows[:, 512:] *= np.linspace(0, 3, len(rows))[:, None]
    check(target, stored, heads=(2, 40), topk=300, lengths=[300], rows=rows, sharpness=12)


@pytest.mark.gpu
@pytest.mark.emulated
@FORMATS
def test_the_last_wave_is_cut_into_runs_and_merged(target, stored, monkeypatch):
    set_sm_count(monkeypatch, 8)
    assert prefill_partial_results(tokens=10, heads=6, topk=512)[1].shape == (2, 64, 4)
    check(target, stored, heads=(2, 3), topk=512, lengths=[5, *[0] * 7, 70, 512])


@pytest.mark.gpu
@pytest.mark.emulated
@pytest.mark.parametrize("magnitude", [0, 1e-5])
def test_tiny_fp8_latents_do_not_vanish_in_half_precision(target, magnitude):
    rows = random_rows(256, magnitude)
    check(target, jnp.uint8, heads=(1, 16), topk=128, lengths=[128], rows=rows)


@pytest.mark.gpu
@FORMATS
@pytest.mark.parametrize(("tokens", "heads"), [(160, (4, 16)), (520, (8, 8)), (300, (1, 16))])
def test_real_shapes(target, stored, tokens, heads):
    lengths = [1, 2047, 0, *range(30, 2048, 97)]
    check(target, stored, heads, 2048, lengths + [2048] * (tokens - len(lengths)), sharpness=4)
