"""Takes real text through the loaded layers, and repeats each block with the references.

Both sides of a block get the same input, so errors do not add up, and a failure names its layer.
"""

import functools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

from glm_jax._src.core.model_config import PAGE_SIZE, ModelConfig
from glm_jax._src.core.xla_settings import compiler_options
from glm_jax._src.model.decoder import Decoder
from glm_jax._src.model.layer import DecoderLayer
from glm_jax._src.model.mlp import MoE
from glm_jax._src.ops.attention.cache import LayerCache, TokenBatch, layer_cache_shapes
from glm_jax._src.ops.comm.allreduce_norm import rms_norm
from glm_jax._src.ops.kernels import REFERENCE, Kernels
from glm_jax._src.ops.layer_slice import as_array
from glm_jax._src.ops.linear import linear_reference
from glm_jax._src.runner.runner import Runner
from glm_jax._src.runner.stage import Stage
from glm_jax._src.tools.doctor.exchange_checks import from_all_processes
from glm_jax._src.tools.doctor.findings import AVOID_KERNELS, Finding, verdict
from glm_jax._src.weights.placement import AXIS, PER_RANK, REPLICATED, own_copy

# The text's last tokens are compared: most go through the prefill kernels, the rest through decode.
_COMPARED, _DECODED = 192, 4
# Real activations have outliers, so a single row gets more room than the median one.
LIMITS = {
    "attention, median row": 0.03,
    "attention, worst row": 0.25,
    "MLP, median row": 0.03,
    "MLP, worst row": 0.25,
    "positions missed by the indexer": 0.1,
}
_FP8_MEDIAN_LIMIT = 0.06
# Router scores this close may fall either way.
_NEAR_TIE = 1e-4


class _State(NamedTuple):
    hidden: Any  # [T, hidden]
    topk_indices: Any  # [T, index_topk]


class _Seen(NamedTuple):
    """What the kernels took and gave on one rank, for the compared tokens."""

    attention_input: jax.Array
    attended: jax.Array
    topk_indices: jax.Array
    mlp_input: jax.Array
    mlp_output: jax.Array
    cache: LayerCache


def text_length(config: ModelConfig) -> int:
    """Long enough that the indexer must drop half of the positions."""
    return 2 * config.index_topk + _COMPARED


def check_layers(runner: Runner, token_ids: np.ndarray) -> Finding:
    """Every process calls it, with `text_length` tokens."""
    config, layout = runner.model_config, runner.layout
    errors = np.zeros((config.num_hidden_layers, len(LIMITS)), np.float32)
    state = _State(
        np.zeros((len(token_ids), config.hidden_size), layout.dtype),
        np.zeros((len(token_ids), config.index_topk), np.int32),
    )
    for stage in runner.stages:
        if stage.is_local:
            if stage.span.is_first:
                state = state._replace(hidden=_embed(stage, token_ids))
            state, errors[stage.span.layers] = _walk(stage, runner.kernels, state)
        if jax.process_count() > 1 and not stage.span.is_last:
            is_source = stage.mesh.devices[0].process_index == jax.process_index()
            state = multihost_utils.broadcast_one_to_all(state, is_source)

    limits = dict(LIMITS)
    if layout.kv_dtype == "fp8":
        limits["attention, median row"] = _FP8_MEDIAN_LIMIT
    by_name = dict(zip(limits, from_all_processes(errors).max(0).T))
    wrong = [
        f"{name}: {found[layers[0]]:.1%} in layer {layers[0]}, and above the limit of "
        f"{limits[name]:.0%} in {len(layers)} layer(s)"
        for name, found in by_name.items()
        if len(layers := np.flatnonzero(found > limits[name]))
    ]
    worst = "; ".join(f"{name} {found.max():.1%}" for name, found in by_name.items())
    detail = (
        "; ".join(wrong) or f"the worst of {len(errors)} layers against the references: {worst}"
    )
    figures = {name: found.tolist() for name, found in by_name.items()}
    return verdict(not wrong, "layers", detail, AVOID_KERNELS, **figures)


def _embed(stage: Stage, token_ids: np.ndarray) -> np.ndarray:
    def embed(weights: list[jax.Array]) -> jax.Array:
        model = Decoder(stage.span, stage.store.modules(weights))
        return jax.lax.psum(model.embedding(jnp.asarray(token_ids), stage.execution), AXIS)

    return np.asarray(own_copy(_program(stage, embed, PER_RANK, REPLICATED)(stage.weights)))


def _walk(stage: Stage, kernels: Kernels, state: _State) -> tuple[_State, np.ndarray]:
    """Returns the state that leaves the stage, and a row of errors for each of its layers."""
    config, modules = stage.span.config, stage.store.modules(stage.weights)
    everywhere = jax.NamedSharding(stage.mesh, REPLICATED)
    state = jax.tree.map(
        lambda x: jax.make_array_from_callback(x.shape, everywhere, x.__getitem__), state
    )
    references: dict[Any, Callable[..., jax.Array]] = {}
    errors = []
    for number, run_kernels in zip(stage.span.layers, _compile_layers(stage, kernels, state)):
        state, seen = run_kernels(stage.weights, state)
        # The references take a layer's place as an argument, so each kind compiles once.
        layer = DecoderLayer(config, modules, number)
        if (kind := jax.tree.structure((layer, seen))) not in references:
            specs = jax.tree.map(lambda leaf: PER_RANK if leaf.ndim else REPLICATED, layer)
            references[kind] = _program(stage, _compare, (specs, PER_RANK), REPLICATED)
        errors.append(np.asarray(own_copy(references[kind](layer, seen))))
    return jax.tree.map(lambda x: np.asarray(own_copy(x)), state), np.array(errors)


def _compile_layers(stage: Stage, kernels: Kernels, state: _State) -> Iterator[Callable[..., Any]]:
    """A kernel finds its layer in the stacks by a constant, so each layer needs its own program."""

    def compile_layer(number: int) -> Callable[..., Any]:
        run = functools.partial(_run_kernels, stage, kernels, number)
        program = _program(stage, run, (PER_RANK, REPLICATED), (REPLICATED, PER_RANK))
        return program.lower(stage.weights, state).compile()

    with ThreadPoolExecutor(8) as pool:
        return pool.map(compile_layer, stage.span.layers)


def _program(stage: Stage, function: Callable[..., Any], in_specs: Any, out_specs: Any) -> Any:
    sharded = jax.shard_map(
        function, mesh=stage.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
    )
    return jax.jit(sharded, compiler_options=compiler_options(stage.platform, "none"))


def _run_kernels(
    stage: Stage, kernels: Kernels, number: int, weights: list[jax.Array], state: _State
) -> tuple[_State, _Seen]:
    config, count = stage.span.config, len(state.hidden)
    layer = DecoderLayer(config, stage.store.modules(weights), number)
    has_indexer, pages = config.layer_has_indexer[number], -(-count // PAGE_SIZE)
    shapes = layer_cache_shapes(config, pages, stage.layout.kv_dtype, has_indexer)
    cache = jax.tree.map(lambda like: jnp.zeros(like.shape, like.dtype), shapes)
    steps = slice(0, count - _DECODED), slice(count - _DECODED, count)

    def add(hidden: jax.Array, partial: jax.Array) -> jax.Array:
        return (hidden + jax.lax.psum(partial.astype(jnp.float32), AXIS)).astype(hidden.dtype)

    x, results = rms_norm(state.hidden, layer.attention_norm, layer.eps), []
    for rows in steps:
        given = None if has_indexer else state.topk_indices[rows]
        tokens = _batch(rows, pages)
        output, cache, picked = layer.attention(x[rows], cache, tokens, given, kernels=kernels)
        results.append((output, picked))
    attended, topk_indices = map(jnp.concatenate, zip(*results))
    hidden = add(state.hidden, attended)
    y = rms_norm(hidden, layer.mlp_norm, layer.eps)
    mlp_output = jnp.concatenate([_mlp(layer, y[rows], kernels) for rows in steps])
    compared = [part[-_COMPARED:] for part in (x, attended, topk_indices, y, mlp_output)]
    return _State(add(hidden, mlp_output), topk_indices), _Seen._make([*compared, cache])


def _compare(layer: DecoderLayer, seen: _Seen) -> jax.Array:
    """The errors that `LIMITS` names, of the worst rank. A NaN counts as infinite."""
    end = text_length(layer.attention.config)
    tokens = _batch(slice(end - _COMPARED, end), seen.cache.latents.shape[0])
    attend = functools.partial(layer.attention, seen.attention_input, seen.cache, tokens)
    # With the kernels' selection, so that near ties in the indexer do not blur this.
    attention = _row_errors(seen.attended, attend(seen.topk_indices, kernels=REFERENCE)[0])
    missed = jnp.zeros(())
    if seen.cache.index_keys is not None:
        due = attend(None, kernels=REFERENCE)[2]
        is_kept = jax.vmap(functools.partial(jnp.isin, method="sort"))(due, seen.topk_indices)
        missed = 1 - is_kept.mean(1).min()
    mlp = _row_errors(seen.mlp_output, _mlp(layer, seen.mlp_input, REFERENCE))
    if isinstance(layer.mlp, MoE):
        mlp = jnp.where(_is_near_tie(layer.mlp, seen.mlp_input), 0, mlp)

    def median(errors: jax.Array) -> jax.Array:
        return jnp.maximum(jnp.median(errors[:-_DECODED]), jnp.median(errors[-_DECODED:]))

    errors = jnp.stack([median(attention), attention.max(), median(mlp), mlp.max(), missed])
    return jax.lax.pmax(jnp.where(jnp.isnan(errors), jnp.inf, errors), AXIS)


def _batch(rows: slice, pages: int) -> TokenBatch:
    """One request, whose pages lie in order."""
    positions = jnp.arange(rows.start, rows.stop)
    per_request = _DECODED if len(positions) == _DECODED else None
    return TokenBatch(positions, 0 * positions, positions, jnp.arange(pages)[None], per_request)


def _mlp(layer: DecoderLayer, x: jax.Array, kernels: Kernels) -> jax.Array:
    if isinstance(layer.mlp, MoE):
        return layer.mlp(x, jnp.ones(len(x), bool), defer=False, kernels=kernels)[0].finalize()
    return layer.mlp(x, kernels=kernels)


def _row_errors(actual: jax.Array, expected: jax.Array) -> jax.Array:
    """Relative to each row's size, or to the median row's where a rank's part nearly cancels."""
    actual, expected = actual.astype(jnp.float32), expected.astype(jnp.float32)
    sizes = jnp.linalg.norm(expected, axis=1)
    return jnp.linalg.norm(actual - expected, axis=1) / jnp.maximum(
        sizes, jnp.median(sizes) + 1e-30
    )


def _is_near_tie(block: MoE, x: jax.Array) -> jax.Array:
    """For each token, whether the last expert that it picks hardly beats the next."""
    weight, bias, top_k, _ = block.router
    scores = jax.nn.sigmoid(linear_reference(x, weight, jnp.float32)) + as_array(bias)
    ranked = -jnp.sort(-jnp.pad(scores, ((0, 0), (0, 1)), constant_values=-jnp.inf), axis=1)
    return ranked[:, top_k - 1] - ranked[:, top_k] < _NEAR_TIE
