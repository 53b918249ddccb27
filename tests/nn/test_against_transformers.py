"""The public model computes what transformers computes, sharded or not."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from glm_jax import GlmForCausalLM
from tests.support import references
from tests.support.checkpoints import RECIPES

PROGRAMS = {}


def logits_of(model, tokens):
    """Models that differ only in their weights share one compiled program."""
    graph, state = nnx.split(model)
    forward = jax.jit(lambda state, tokens: nnx.merge(graph, state)(tokens).logits)
    return PROGRAMS.setdefault(model.config.layer_has_indexer, forward)(state, tokens)


@jax.jit
def gradients_of(model, tokens):
    def loss(model):
        logits = model(tokens).logits[:, :-1]
        return optax.softmax_cross_entropy(logits, jax.nn.one_hot(tokens[:, 1:], 320)).mean()

    return nnx.grad(loss)(model)


def assert_gradients_match(gradients, stored):
    actual = {".".join(map(str, path)): g[...] for path, g in nnx.to_flat_state(gradients)}
    assert sorted(actual) == list(stored["name"])
    for name, expected in stored:
        assert expected.any() != (".indexer." in name)
        tolerance = 1e-4 * np.abs(expected).max()
        sketch = references.sketch(np.asarray(actual[name]))
        np.testing.assert_allclose(sketch, expected, 0, tolerance, err_msg=name)


@pytest.mark.parametrize("recipe", RECIPES)
def test_logits_match_in_every_format_well_past_index_topk(tmp_path, recipe):
    stored = references.load_case(recipe, tmp_path)
    model = GlmForCausalLM.from_pretrained(tmp_path, dtype=jnp.float32)
    (tokens,) = stored["tokens"]
    assert len(tokens) > 4 * model.config.index_topk
    (logits,) = np.asarray(logits_of(model, tokens[None]))
    np.testing.assert_allclose(logits[references.LOGIT_POSITIONS], stored["logits"], 0, 1e-3)
    logprobs = np.asarray(jax.nn.log_softmax(logits))[np.arange(len(tokens) - 1), tokens[1:]]
    np.testing.assert_allclose(logprobs, stored["float32"][0, 1:], 0, 1e-3)


@pytest.mark.slow
def test_hidden_states_match(tmp_path):
    stored = references.load_case("states", tmp_path)
    model = GlmForCausalLM.from_pretrained(tmp_path, dtype=jnp.float32)
    output = jax.jit(lambda model: model(stored["tokens"], output_hidden_states=True))(model)
    *entering, last = output.hidden_states
    np.testing.assert_allclose(np.concatenate(entering), stored["hidden_states"], 0, 1e-4)
    np.testing.assert_allclose(
        np.asarray(last) @ model.lm_head.weight[...].T, output.logits, 0, 1e-2
    )


def test_gradients_match_under_remat(tmp_path):
    stored = references.load_case("gradients", tmp_path)
    model = GlmForCausalLM.from_pretrained(tmp_path, dtype=jnp.float32)
    model.gradient_checkpointing = True
    assert_gradients_match(gradients_of(model, stored["tokens"]), stored["gradients"])


@pytest.mark.parametrize(
    "axis_type", [pytest.param(AxisType.Explicit, marks=pytest.mark.slow), AxisType.Auto]
)
def test_a_data_by_tp_mesh_gives_the_same(tmp_path, axis_type):
    stored = references.load_case("gradients", tmp_path)
    mesh = jax.make_mesh((2, 2), ("data", "tp"), (axis_type,) * 2, devices=jax.devices("cpu")[:4])
    model = GlmForCausalLM.from_pretrained(tmp_path, dtype=jnp.float32, mesh=mesh)
    for name, weight in model.state_dict().items():
        if name.endswith(("gate_up_proj", "down_proj", "o_proj.weight", "lm_head.weight")):
            assert weight.addressable_data(0).size == weight.size // 2
    tokens = np.concatenate([stored["tokens"]] * 2)

    if axis_type == AxisType.Explicit:
        with jax.set_mesh(mesh):
            gradients = gradients_of(model, jax.device_put(tokens, NamedSharding(mesh, P("data"))))
        assert_gradients_match(gradients, stored["gradients"])
    else:
        tokens[0] = tokens[0, ::-1]
        logits = model(tokens).logits
        assert len(logits.addressable_data(0)) == 1
        whole = GlmForCausalLM.from_pretrained(tmp_path, dtype=jnp.float32)
        expected = [logits_of(whole, row[None])[0] for row in tokens]
        np.testing.assert_allclose(logits, expected, 0, 1e-4)


def test_transformers_reads_what_save_pretrained_writes(tmp_path):
    transformers = pytest.importorskip("transformers")
    source = references.write_case("modelopt-mixed", tmp_path / "source")
    ours = GlmForCausalLM.from_pretrained(source, dtype=jnp.float32)
    ours.save_pretrained(tmp_path / "saved")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved").state_dict()
    assert sorted(theirs) == sorted(ours.state_dict())
    for name, weight in ours.state_dict().items():
        np.testing.assert_array_equal(theirs[name].numpy(), weight, name, strict=True)
