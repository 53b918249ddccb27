"""The weights by the names that callers know: a checkpoint's, and transformers' in memory.

The two differ only in the routed experts. A checkpoint has a matrix for each expert and
projection; transformers stacks a layer's as `gate_up_proj`, gate first, and `down_proj`.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from glm_jax._src.core.model_config import ModelConfig
from glm_jax._src.weights.description import ExpertMatrices, Matrix, Vector, Weight, model_groups


class Parameter(NamedTuple):
    """One of transformers' parameters. Only `gate_up_proj` has two parts."""

    parts: tuple[Weight, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        first = self.parts[0]
        if isinstance(first, ExpertMatrices):
            return first.num_experts, len(self.parts) * first.shape[0], first.shape[1]
        return (first.size,) if isinstance(first, Vector) else first.shape

    @property
    def split(self) -> int | None:
        """The axis that tensor parallelism cuts."""
        first = self.parts[0]
        if isinstance(first, Vector) or first.split is None:
            return None
        return first.split + isinstance(first, ExpertMatrices)

    def as_stored(self, name: str, value: Any) -> Iterator[tuple[str, Any]]:
        """`value`, as the tensors of a checkpoint."""
        for at, part in enumerate(self.parts):
            if not isinstance(part, ExpertMatrices):
                yield name, value
                continue
            rows = slice(at * part.shape[0], (at + 1) * part.shape[0])
            for expert in range(part.num_experts):
                yield f"{expert_module(part, expert)}.weight", value[expert, rows]


def parameter_name(weight: Weight) -> str:
    if isinstance(weight, ExpertMatrices):
        stacked = "down_proj" if weight.projection == "down_proj" else "gate_up_proj"
        return f"{weight.block}.experts.{stacked}"
    return f"{weight.name}.weight" if isinstance(weight, Matrix) else weight.name


def expert_module(weight: ExpertMatrices, expert: int) -> str:
    return f"{weight.block}.experts.{expert}.{weight.projection}"


def parameters(config: ModelConfig, *, has_mtp: bool) -> dict[str, Parameter]:
    """In the description's order, so that those of one group stand together."""
    parts: dict[str, list[Weight]] = {}
    for group in model_groups(config, has_mtp=has_mtp):
        for weight in group.weights.values():
            parts.setdefault(parameter_name(weight), []).append(weight)
    return {name: Parameter(tuple(weights)) for name, weights in parts.items()}
