"""The public model's arguments, costs, adapters and files."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from glm_jax import GlmError, GlmForCausalLM
from glm_jax._src.core.model_config import ModelConfig
from glm_jax._src.nn import functional
from glm_jax._src.weights.shards import Checkpoint
from tests.support.checkpoints import (
    make_checkpoint,
    make_config,
    make_prompt,
    make_tensors,
    move_mtp_layer_out_of_the_index,
)
from tests.support.dense_model import DenseModel

SIZES = {"num_hidden_layers": 2, "index_topk": 8}
LENGTH = 24
NO_ROUTES = np.full((2, LENGTH, 2, 2), -1)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("model"), mtp=True, **SIZES)


@pytest.fixture(scope="module")
def model(folder):
    return GlmForCausalLM.from_pretrained(folder, dtype=jnp.float32)


def dense_model(**sizes):
    config = make_config(mtp=True, **SIZES, **sizes)
    return DenseModel(config, make_tensors(config))


@jax.jit
def run(model, tokens, mask, segments, routes):
    outputs = {"output_routed_experts": True, "output_attentions": True}
    return model(tokens, mask, segment_ids=segments, routed_experts=routes, **outputs)


def test_padding_and_packing_change_nothing(model):
    first, second = make_prompt(13), make_prompt(9)
    padded = [-100] * 5 + first[:6] + [999] * 3 + first[6:] + [-1] * 3
    tokens = np.array([padded, first + second + [0] * 2])
    mask = np.array([[0] * 5 + [1] * 6 + [0] * 3 + [1] * 7 + [0] * 3, [1] * 22 + [0] * 2])
    segments = np.array([[0] * LENGTH, [7] * 13 + [3] * 11])
    output = jax.device_get(run(model, tokens, mask, segments, NO_ROUTES))

    alone = [dense_model().logits(prompt) for prompt in (first, first, second)]
    np.testing.assert_allclose(output.logits[mask == 1], np.concatenate(alone), 0, 1e-4)
    assert np.isfinite(output.logits).all()
    assert (output.routed_experts[mask == 0] == -1).all()
    attended = output.attentions[1][1, 0] > 0
    assert attended[12].sum() == 8 and not attended[13:22, :13].any()


def test_given_routes_are_replayed(model):
    tokens, ones = (
        np.array([make_prompt(LENGTH, seed) for seed in (0, 1)]),
        np.ones((2, LENGTH), int),
    )
    free = jax.device_get(run(model, tokens, ones, ones, NO_ROUTES))
    assert (free.routed_experts[:, :, 0] == -1).all() and (free.routed_experts[:, :, 1] >= 0).all()
    np.testing.assert_array_equal(
        run(model, tokens, ones, ones, free.routed_experts).logits, free.logits
    )

    routes = NO_ROUTES.copy()
    routes[0, :, 1] = 2, 5
    forced = jax.device_get(run(model, tokens, ones, ones, routes))
    biased = dense_model()
    biased.tensors["model.layers.1.mlp.gate.e_score_correction_bias"][[2, 5]] = 9
    np.testing.assert_allclose(forced.logits[0], biased.logits(tokens[0]), 0, 1e-4)
    np.testing.assert_allclose(forced.logits[1], free.logits[1], 0, 1e-5)
    assert (forced.routed_experts[0, :, 1] == (2, 5)).all()


@pytest.mark.parametrize("shares", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_chained_drafts_match_the_dense_model(tmp_path, shares):
    make_checkpoint(tmp_path, mtp=True, index_share_for_mtp_iteration=shares, **SIZES)
    model = GlmForCausalLM.from_pretrained(tmp_path, dtype=jnp.float32)
    dense, prompt = dense_model(index_share_for_mtp_iteration=shares), make_prompt(20)
    expected = dense.draft_logits(prompt, 3)
    tokens = np.array([prompt + list(expected.argmax(-1))])
    hidden = dense.hidden(tokens[0])[None]
    drafts = jax.jit(lambda model: model.draft(tokens, hidden, num_drafts=3))(model)
    actual = [np.asarray(draft.logits)[0, len(prompt) - 2] for draft in drafts]
    np.testing.assert_allclose(actual, expected, 0, 1e-4)


@pytest.mark.slow
def test_lora_trains_alone_and_is_merged_when_saved(folder, tmp_path):
    model = GlmForCausalLM.from_pretrained(folder, dtype=jnp.float32)
    attention, rngs = model.model.layers[1].self_attn, nnx.Rngs(0)
    for name in ("kv_b_proj", "o_proj"):
        base = getattr(attention, name)
        adapter = nnx.LoRA(base.in_features, 2, base.out_features, base_module=base, rngs=rngs)
        setattr(attention, name, adapter)
    tokens = np.array([make_prompt(8)])

    @nnx.jit
    def step(model):
        def loss(model):
            logits = nnx.remat(lambda model: model(tokens).logits)(model)
            return -logits[0, -1, 5], logits[0]

        only_adapters = nnx.DiffState(0, nnx.LoRAParam)
        gradients, logits = nnx.grad(loss, argnums=only_adapters, has_aux=True)(model)
        adapters = nnx.state(model, nnx.LoRAParam)
        nnx.update(model, jax.tree.map(lambda x, g: x - 0.01 * g, adapters, gradients))
        return logits

    before = step(model)
    assert attention.kv_b_proj.lora_b[...].any()
    model.save_pretrained(tmp_path)
    after = step(model)
    assert after[-1, 5] > before[-1, 5] + 0.01

    saved, reference = Checkpoint(tmp_path), dense_model()
    reference.tensors = {name: saved.read(name).astype(float) for name in reference.tensors}
    assert len(saved) == len(reference.tensors)
    np.testing.assert_allclose(after, reference.logits(tokens[0]), 0, 1e-4)


def test_overwriting_leaves_nothing_of_the_old_checkpoint_in_force(model, tmp_path):
    make_checkpoint(tmp_path, "modelopt-nvfp4", seed=1, mtp=True, **SIZES)
    move_mtp_layer_out_of_the_index(tmp_path)
    declared = {"quantization": {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8"}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(declared))
    (tmp_path / "optimizer.safetensors").write_bytes(b"kept")
    model.save_pretrained(tmp_path, overwrite=True)

    again = GlmForCausalLM.from_pretrained(tmp_path, dtype=jnp.float32).state_dict()
    for name, weight in model.state_dict().items():
        np.testing.assert_array_equal(again[name], weight, strict=True)
    assert ModelConfig.from_folder(tmp_path) == model.config
    assert (tmp_path / "optimizer.safetensors").read_bytes() == b"kept"


def test_a_model_saved_without_the_mtp_layer_does_not_inherit_an_old_one(tmp_path):
    source = make_checkpoint(tmp_path / "source", mtp=True, **SIZES)
    move_mtp_layer_out_of_the_index(source)
    (tmp_path / "saved").mkdir()
    (source / "mtp.safetensors").rename(tmp_path / "saved/mtp.safetensors")
    GlmForCausalLM.from_pretrained(source).save_pretrained(tmp_path / "saved", overwrite=True)
    assert len(GlmForCausalLM.from_pretrained(tmp_path / "saved").model.layers) == 2


def test_overwriting_a_folder_of_links_leaves_their_targets_alone(model, tmp_path):
    """A Hugging Face snapshot is one, and other revisions share its targets."""
    targets = make_checkpoint(tmp_path / "targets", "fp8-block", **SIZES)
    (targets / "generation_config.json").write_text("{}")
    before = {path.name: path.read_bytes() for path in targets.iterdir()}
    (tmp_path / "links").mkdir()
    for name in before:
        (tmp_path / "links" / name).symlink_to(targets / name)
    model.save_pretrained(tmp_path / "links", overwrite=True)
    assert {path.name: path.read_bytes() for path in targets.iterdir()} == before
    assert "eos_token_id" in (tmp_path / "links/generation_config.json").read_text()


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
def test_saving_replaces_no_file_unasked(model, tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(GlmError, match=f"holds {name}.*overwrite=True"):
        model.save_pretrained(tmp_path)
    with pytest.raises(GlmError, match=f"cannot save.*{name}"):
        model.save_pretrained(tmp_path / name)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_from_config_names_what_it_takes(model, folder):
    for config in (model.config, folder):
        with pytest.raises(GlmError, match="contents of a config"):
            GlmForCausalLM.from_config(config, rngs=nnx.Rngs(0))
    with pytest.raises(GlmError, match=r"nnx.Rngs\(0\)"):
        GlmForCausalLM.from_config(make_config(), rngs=jax.random.key(0))


def test_the_saved_config_describes_the_saved_weights(tmp_path):
    compression = {"quant_method": "compressed-tensors", "format": "float-quantized"}
    config = {**make_config(), "tie_word_embeddings": True, "compression_config": compression}
    GlmForCausalLM.from_config(config, rngs=nnx.Rngs(0)).save_pretrained(tmp_path)
    saved = json.loads((tmp_path / "config.json").read_text())
    assert saved["tie_word_embeddings"] is False and "compression_config" not in saved


@pytest.mark.parametrize("name", ["dtype", "param_dtype"])
@pytest.mark.parametrize("dtype", [jnp.int8, jnp.float8_e4m3fn, "auto"])
def test_a_type_that_would_ruin_the_weights_is_refused(folder, name, dtype):
    with pytest.raises(GlmError, match=f"^{name} must be bfloat16"):
        GlmForCausalLM.from_pretrained(folder, **{name: dtype})
    with pytest.raises(GlmError, match=f"^{name} must be bfloat16"):
        GlmForCausalLM.from_config(make_config(), rngs=nnx.Rngs(0), **{name: dtype})


@pytest.mark.slow
def test_a_saved_model_loads_again_and_is_never_replaced_unasked(tmp_path):
    source = make_checkpoint(tmp_path / "source", "modelopt-nvfp4", **SIZES)
    model = GlmForCausalLM.from_pretrained(source)
    model.save_pretrained(tmp_path / "saved")
    again = GlmForCausalLM.from_pretrained(tmp_path / "saved").state_dict()
    for name, weight in model.state_dict().items():
        np.testing.assert_array_equal(again[name], weight, strict=True)
    assert "quantization_config" not in json.loads((tmp_path / "saved/config.json").read_text())
    assert (tmp_path / "saved/tokenizer.json").exists()

    with pytest.raises(GlmError, match="overwrite=True"):
        model.save_pretrained(source)
    model.model.layers[1].self_attn.o_proj = nnx.Sequential()
    with pytest.raises(GlmError, match="weight belongs to a Sequential"):
        model.save_pretrained(tmp_path / "saved", overwrite=True)
    assert len(GlmForCausalLM.from_pretrained(tmp_path / "saved").state_dict()) == len(again)


def abstract_gradient(length, **sizes):
    config = make_config(num_hidden_layers=1, **sizes)
    model = nnx.eval_shape(lambda: GlmForCausalLM.from_config(config, rngs=nnx.Rngs(0)))
    gradient = jax.jit(nnx.grad(lambda model, tokens: model(tokens).logits.sum()))
    return gradient.lower(model, jax.ShapeDtypeStruct((1, length), jnp.int32))


@pytest.mark.slow
def test_a_gradient_needs_far_less_memory_than_one_seq_by_seq_matrix():
    length = 2**17
    assert abstract_gradient(length).compile().memory_analysis().temp_size_in_bytes < length**2 / 2


@pytest.mark.slow
def test_experts_that_are_not_picked_cost_no_arithmetic():
    def flops(experts):
        sizes = {"first_k_dense_replace": 0, "moe_intermediate_size": 4096}
        return abstract_gradient(4096, n_routed_experts=experts, **sizes).cost_analysis()["flops"]

    assert flops(64) < 1.1 * flops(4)


@pytest.mark.parametrize("tokens", [1, 37])
def test_experts_are_right_when_all_tokens_pick_the_same(tokens):
    rng = np.random.default_rng(0)
    x, gate_up, down = (rng.normal(size=s) for s in [(tokens, 8), (6, 8, 8), (6, 8, 4)])
    picks, weights = np.tile([5, 0], (tokens, 1)), np.tile([1.0, 0.0], (tokens, 1))
    gate, up = np.split(x @ gate_up[5].T, 2, axis=1)
    actual = functional.routed_experts(x, picks, weights, gate_up, down)
    np.testing.assert_allclose(actual, (gate / (1 + np.exp(-gate)) * up) @ down[5].T, 1e-2, 1e-2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"input_ids": [1, 2]}, r"\[batch, seq\]"),
        ({"input_ids": [[1.0, 2.0]]}, "must hold integers"),
        ({"input_ids": [[1, 2], [3]]}, "input_ids must be an array.*Pad"),
        ({"input_ids": "Hello"}, "input_ids must be an array"),
        ({"input_ids": [[1, 2]], "attention_mask": [[1], []]}, "attention_mask must be an array"),
        ({"input_ids": [[1, 320]]}, "from 0 to 319, but holds 320"),
        ({"input_ids": [[1, 2]], "attention_mask": [[1]]}, "attention_mask must"),
        ({"input_ids": [[1, 2]], "routed_experts": np.zeros((2, 2, 2), int)}, r"\(1, 2, 2, 2\)"),
        ({"input_ids": [[1, 2]], "routed_experts": np.full((1, 2, 2, 2), 8)}, "from -1 to 7"),
    ],
)
def test_bad_input_is_refused_with_its_cause(model, arguments, message):
    with pytest.raises(GlmError, match=message):
        model(**arguments)
