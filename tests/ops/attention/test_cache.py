import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

from glm_jax._src.core.errors import ConfigError
from glm_jax._src.ops.attention.cache import (
    decode_rows,
    encode_rows,
    layer_cache_shapes,
    random_layer_cache,
)
from tests.support.attention import TINY


def test_fp8_rows_keep_their_precision_at_any_magnitude():
    rows = np.random.default_rng(0).standard_normal((4, 576), np.float32)
    rows[:, :512] *= np.float32([[1e-4], [1], [1e4], [0]])
    decoded = jax.jit(lambda r: decode_rows(encode_rows(r, 512, jnp.uint8), 512))(rows)

    scale = 2 ** np.ceil(np.log2(np.abs(rows[:3, :512]).max(1, keepdims=True) / 448))
    codes = (rows[:3, :512] / scale).astype(ml_dtypes.float8_e4m3fn)
    np.testing.assert_array_equal(decoded[:3, :512], codes.astype(np.float32) * scale)
    np.testing.assert_array_equal(decoded[3, :512], 0)
    np.testing.assert_array_equal(decoded[:, 512:], np.float32(rows[:, 512:].astype(jnp.bfloat16)))


def test_a_random_cache_decodes_to_ordinary_numbers():
    shapes = layer_cache_shapes(TINY, 4, "fp8", has_indexer=True)

    @jax.jit
    def deviations(key):
        cache = random_layer_cache(TINY, shapes, key)
        assert [a.shape for a in cache] == [s.shape for s in shapes]
        return decode_rows(cache.latents, 20).std(), decode_rows(cache.index_keys, 16).std()

    np.testing.assert_allclose(deviations(jax.random.key(0)), 1, atol=0.1)


def test_an_unknown_cache_type_is_named():
    with pytest.raises(ConfigError, match="int4"):
        layer_cache_shapes(TINY, 4, "int4", has_indexer=False)
