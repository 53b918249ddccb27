import dataclasses

import jax
import numpy as np
import pytest

from glm_jax._src.core.model_config import ModelConfig
from glm_jax._src.weights import dummy
from glm_jax._src.weights.dummy import DummySource
from tests.support.checkpoints import make_config
from tests.support.experts_decoding import decode_experts

SHAPE = (128, 256)


def dummy_source(format="nvfp4", rank=0, ranks=1, layer=1, **options):
    config = dataclasses.replace(ModelConfig.from_dict(make_config()), expert_format=format)
    return DummySource(config, rank, ranks, np.float32, **options).scope(
        f"model.layers.{layer}.mlp"
    )


def up_experts(source, split=1):
    return source.experts("up_proj", 4, SHAPE, split)


@pytest.mark.parametrize("format", ["nvfp4", "fp8", "dense"])
@pytest.mark.parametrize("split", [0, 1])
def test_ranks_hold_slices_of_one_model(format, split):
    whole = up_experts(dummy_source(format), split)
    slices = [up_experts(dummy_source(format, rank, 2), split) for rank in range(2)]
    assert whole.format == slices[0].format == format
    joined = np.concatenate([decode_experts(part) for part in slices], axis=split + 1)
    np.testing.assert_array_equal(joined, decode_experts(whole))


def test_replicated_matrices_are_equal_on_every_rank():
    first, last = (dummy_source(rank=rank, ranks=4).matrix("gate", SHAPE) for rank in (0, 3))
    np.testing.assert_array_equal(first, last)


@pytest.mark.parametrize("format", ["nvfp4", "fp8", "dense"])
def test_weights_keep_unit_variance_and_repeat_nowhere(format):
    weights = [decode_experts(up_experts(dummy_source(format, layer=layer))) for layer in (1, 2)]
    rows = np.concatenate(weights).reshape(-1, SHAPE[1])
    assert rows.std() * np.sqrt(SHAPE[1]) == pytest.approx(1, abs=0.03)
    assert np.abs(np.corrcoef(rows) - np.eye(len(rows))).max() < 0.45


@pytest.mark.parametrize("format", ["nvfp4", "dense"])
def test_device_and_host_make_the_same_values(monkeypatch, format):
    on_host = decode_experts(up_experts(dummy_source(format, 1, 2)))
    monkeypatch.setattr(dummy, "_HOST_VALUES", 0)
    on_device = decode_experts(up_experts(dummy_source(format, 1, 2)))
    np.testing.assert_allclose(on_device, on_host, rtol=1e-6)


@pytest.mark.parametrize(("declared", "expected"), [("nvfp4", "dense"), ("fp8", "fp8")])
def test_mtp_layer_has_its_published_format(declared, expected):
    assert up_experts(dummy_source(declared, layer=4)).format == expected


@pytest.mark.parametrize("format", ["nvfp4", "fp8", "dense"])
def test_abstract_source_gives_the_real_shapes(format):
    real = up_experts(dummy_source(format, 1, 2))
    shapes = jax.eval_shape(lambda: up_experts(dummy_source(format, 1, 2, abstract=True)))
    assert [(a.shape, a.dtype) for a in jax.tree.leaves(shapes)] == [
        (a.shape, a.dtype) for a in jax.tree.leaves(real)
    ]
