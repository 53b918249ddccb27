"""The memory budget at GLM-5.2's sizes. Only shapes are made."""

import dataclasses
from pathlib import Path

import pytest

from glm_jax._src.core.engine_config import GIB, EngineConfig
from glm_jax._src.core.errors import ConfigError
from glm_jax._src.core.plan import Chunk, Sizes, StepPlan
from glm_jax._src.runner.buckets import make_buckets, pick_bucket
from glm_jax._src.runner.budget import plan_budget
from glm_jax._src.runner.layout import Layout

MODEL = Path(__file__).parents[2] / "scripts" / "glm-5.2-nvfp4"
CONFIG = EngineConfig(model=str(MODEL), load_format="dummy", tensor_parallel_size=4)


@pytest.fixture(scope="module")
def layout():
    return Layout.settle(CONFIG)


def budget(layout, gib, **changes):
    return plan_budget(dataclasses.replace(CONFIG, **changes), layout, gib * GIB)


def test_the_cache_takes_what_weights_and_work_leave(layout):
    plan = budget(layout, 128)
    # A rank's share of the published checkpoint: 113.6 GB, and 5.1 GB for the MTP layer.
    assert plan.weights == pytest.approx(118.7e9, rel=0.002)
    page = plan.cache // plan.sizes.num_pages
    assert 0 <= 128 * GIB - plan.weights - plan.work - plan.cache < page
    assert plan.sizes.max_model_len == plan.sizes.cache_tokens() > 256_000
    assert f"{plan.sizes.cache_tokens():,} tokens" in plan.describe()


@pytest.mark.parametrize(
    ("gib", "changes", "message"),
    [
        (80, {}, r"needs 110\.\d+ GiB of weights.* but has 80\.00 GiB"),
        (
            128,
            {"max_model_len": 1_000_000},
            r"cache of 1,000,000 tokens.* room for 2\d\d,\d+ tokens",
        ),
        (128, {"max_model_len": 2_000_000}, "above the model's max_position_embeddings"),
        (128, {"max_model_len": 200, "kv_cache_tokens": 128}, "does not fit in --kv-cache-tokens"),
        (128, {"max_num_batched_tokens": 3}, "cannot hold a token and 3 drafts"),
    ],
)
def test_what_cannot_fit_is_refused_with_the_numbers(layout, gib, changes, message):
    with pytest.raises(ConfigError, match=message):
        budget(layout, gib, **changes)


@pytest.mark.parametrize("fine", [False, True])
@pytest.mark.parametrize(("slots", "batched", "drafts"), [(32, 4096, 3), (50, 7, 5), (3, 100, 0)])
def test_every_plan_within_the_limits_has_a_bucket(fine, slots, batched, drafts):
    buckets = make_buckets(Sizes(1000, slots, batched, drafts, 100), fine=fine)
    for decodes in range(1, min(slots, batched // (1 + drafts)) + 1):
        tokens = decodes * (1 + drafts)
        bucket = pick_bucket(buckets, StepPlan(decodes=range(decodes)), tokens)
        assert bucket.tokens_per_request == 1 + drafts
        assert bucket.requests == decodes or not fine or decodes > 8
    chunks = [Chunk(slot, 0, [0], None) for slot in range(min(slots, batched))]
    assert pick_bucket(buckets, StepPlan(chunks=chunks), batched).tokens == batched
