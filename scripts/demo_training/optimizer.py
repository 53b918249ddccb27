"""One training step: Muon for the layers' matrices, Adam for the rest."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from demo_training import model, objective
from demo_training.batches import Batch

_ROUTER_BIAS = "mlp.gate.e_score_correction_bias"


class State(NamedTuple):
    params: model.Params
    optimizer: optax.OptState


def _orthogonalize(update: jax.Array) -> jax.Array:
    """Muon's Newton-Schulz steps. optax's own run as float32 loops, which split the CUDA graph."""
    rows, columns = update.shape[-2:]
    x = update.mT if rows > columns else update
    x = (x / (jnp.linalg.norm(x, axis=(-2, -1), keepdims=True) + 1e-12)).astype(jnp.bfloat16)
    for _ in range(5):
        gram = x @ x.mT
        x = 3.4445 * x + (2.0315 * gram @ gram - 4.775 * gram) @ x
    return (x.mT if rows > columns else x).astype(jnp.float32) * max(1, rows / columns) ** 0.5


def _method(name: str) -> str:
    is_matrix = name in model.LAYER_TENSORS and len(model.LAYER_TENSORS[name][1]) > 1
    return "muon" if is_matrix and not name.endswith(("mlp.gate", "weights_proj")) else "adam"


_OPTIMIZER = optax.chain(
    optax.clip_by_global_norm(1.0),
    optax.multi_transform(
        {
            "muon": optax.chain(
                optax.trace(0.92, nesterov=True),
                optax.stateless_with_tree_map(lambda update, _: _orthogonalize(update)),
                optax.add_decayed_weights(0.05),
                optax.scale(-0.012),
            ),
            "adam": optax.adamw(3e-3, b2=0.98, weight_decay=0.01),
        },
        lambda params: {name: _method(name) for name in params},
    ),
)


def initial_state(seed: int) -> State:
    """On the host, so that nothing but the step is compiled."""
    params = model.initial_params(seed)
    shapes = jax.eval_shape(_OPTIMIZER.init, params)
    zeros = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)
    return jax.device_put(State(params, zeros))  # type: ignore[arg-type]


def phase_at(progress: float) -> objective.Phase:
    learning_rate = min(progress / 0.02 + 0.01, 1.0, (1.005 - progress) / 0.7)
    return objective.Phase(learning_rate, quantized=progress > 0.65)


def _step(state: State, rows: jax.Array, phase: objective.Phase) -> tuple[State, objective.Report]:
    batch = Batch(*rows.astype(jnp.int32))
    gradients, report = jax.grad(objective.loss, has_aux=True)(state.params, batch, phase)
    updates, optimizer = _OPTIMIZER.update(gradients, state.optimizer, state.params)
    # The router's bias has no gradient. It moves against each expert's load.
    even_load = model.EXPERTS_PER_TOKEN / model.EXPERTS
    updates[_ROUTER_BIAS] = 1e-3 * jnp.sign(even_load - report.expert_load)
    params = jax.tree.map(lambda p, u: p + phase.learning_rate * u, state.params, updates)
    return State(params, optimizer), report


step = jax.jit(_step, donate_argnums=0)
