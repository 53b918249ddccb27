import dataclasses
import pickle

import jax.numpy as jnp
import numpy as np
import pytest

from glm_jax import SamplingParams
from glm_jax._src.core.errors import RequestError


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("temperature", -1),
        ("temperature", float("nan")),
        ("temperature", 1e300),
        ("temperature", "hot"),
        ("top_p", 0),
        ("top_k", 1.5),
        ("min_p", 2),
        ("repetition_penalty", 1e-40),
        ("frequency_penalty", 3),
        ("max_tokens", -1),
        ("n", 0),
        ("max_tokens", True),
        ("min_tokens", 11),
        ("seed", 2**64),
        ("seed", jnp.float32(3)),
        ("seed", np.True_),
        ("logprobs", 21),
        ("stop", [""]),
        ("stop", 7),
        ("stop_token_ids", [-1]),
        ("logit_bias", {1: float("inf")}),
        ("logit_bias", {"1": 1}),
    ],
)
def test_a_bad_setting_is_refused_by_name(name, value):
    with pytest.raises(RequestError, match=name):
        SamplingParams(**{"max_tokens": 10, name: value})


def test_a_lone_stop_string_is_not_split_into_characters():
    assert SamplingParams(stop="END").stop == ("END",)


def test_none_and_numpy_values_are_accepted():
    params = SamplingParams(stop=None, presence_penalty=None, seed=np.int64(3))
    assert params == SamplingParams(seed=3)


def test_jax_values_become_python_numbers():
    params = SamplingParams(seed=jnp.int32(3), stop_token_ids=jnp.arange(2), top_p=jnp.float32(1))
    assert repr(params) == repr(SamplingParams(seed=3, stop_token_ids=[0, 1], top_p=1))


def test_replace_validates_and_pickle_keeps_every_value():
    params = SamplingParams(max_tokens=4, stop=["a"], logit_bias={1: 2}, seed=2**64 - 1)
    assert pickle.loads(pickle.dumps(params)) == dataclasses.replace(params) == params
    with pytest.raises(RequestError, match="min_tokens"):
        dataclasses.replace(params, min_tokens=5)
