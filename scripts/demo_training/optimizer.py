"""One training step: Muon for the layers' matrices, Adam for the rest."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from demo_training import objective
from demo_training.batches import Batch
from demo_training.student import Student


class State(NamedTuple):
    student: Student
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


def _orthogonalize_all(updates: optax.Updates) -> optax.Updates:
    """Those of one shape as one stack, which takes far fewer kernels."""
    leaves, structure = jax.tree.flatten(updates)
    results = {
        shape: iter(_orthogonalize(jnp.stack([leaf for leaf in leaves if leaf.shape == shape])))
        for shape in dict.fromkeys(leaf.shape for leaf in leaves)
    }
    return jax.tree.unflatten(structure, [next(results[leaf.shape]) for leaf in leaves])


def _method(path: jax.tree_util.KeyPath, value: jax.Array) -> str:
    names = set(jax.tree_util.keystr(path, simple=True, separator=".").split("."))
    is_matrix = "layers" in names and value.ndim > 1
    return "muon" if is_matrix and not names & {"gate", "weights_proj"} else "adam"


_OPTIMIZER = optax.chain(
    optax.clip_by_global_norm(1.0),
    optax.multi_transform(
        {
            "muon": optax.chain(
                optax.trace(0.92, nesterov=True),
                optax.stateless(lambda updates, _: _orthogonalize_all(updates)),
                optax.add_decayed_weights(0.05),
                optax.scale(-0.012),
            ),
            "adam": optax.adamw(3e-3, b2=0.98, weight_decay=0.01),
        },
        lambda params: jax.tree.map_with_path(_method, params),
    ),
)


def initial_state(seed: int) -> State:
    """On the host, so that nothing but the step is compiled."""
    student = Student(seed)
    shapes = jax.eval_shape(_OPTIMIZER.init, nnx.state(student, nnx.Param))
    zeros = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)
    return State(student, jax.device_put(zeros))


def phase_at(progress: float) -> objective.Phase:
    learning_rate = min(progress / 0.02 + 0.01, 1.0, (1.005 - progress) / 0.7)
    return objective.Phase(learning_rate, quantized=progress > 0.65)


def _step(state: State, rows: jax.Array, phase: objective.Phase) -> tuple[State, objective.Report]:
    student, batch = state.student, Batch(*rows.astype(jnp.int32))
    gradients, report = nnx.grad(objective.loss, has_aux=True)(student, batch, phase)
    params = nnx.state(student, nnx.Param)
    updates, optimizer = _OPTIMIZER.update(gradients, state.optimizer, params)
    nnx.update(student, jax.tree.map(lambda p, u: p + phase.learning_rate * u, params, updates))
    # The router's bias has no gradient. It moves against each expert's load.
    for layer, load in zip(student.glm.model.layers[1:], report.expert_load, strict=True):
        push = phase.learning_rate * 1e-3 * jnp.sign(load.mean() - load)
        layer.mlp.gate.e_score_correction_bias[...] += push
    return State(student, optimizer), report


step = jax.jit(_step, donate_argnums=0)
