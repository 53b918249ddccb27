"""Exercises the exchange between ranks. Every process of the mesh makes the same calls."""

import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from glm_jax._src.ops.comm.all_gather import all_gather
from glm_jax._src.ops.comm.allreduce_norm import fused_allreduce_rms_norm
from glm_jax._src.ops.comm.token_split import TokenSplit
from glm_jax._src.ops.comm.workspace import Workspace
from glm_jax._src.ops.moe.output import MoEOutput, UnfinalizedMoEOutput

# A few BF16 roundings. A sum that lost one route or one rank is off by far more.
ERROR_LIMIT = 0.025
CHECKED_TOKENS = (1, 4, 28, 128)
_STRESS_TOKENS = (128, 1, 28, 4, 64, 12)
_TIMED_CALLS = 16
_ROWS, _TOP_K, _SCALE, _EPS = 256, 8, 2.5, 1e-5


class Accuracy(NamedTuple):
    # The worst element, relative to its own size plus its row's.
    error: float
    ranks_agree: bool
    gathers_exactly: bool


class _Operands(NamedTuple):
    rows: Any
    route_weights: Any
    routes: Any
    shared: Any
    residual: Any
    norm_weight: Any


def from_all_processes(value: Any) -> np.ndarray:
    """Stacks every process's value. It travels by XLA's collectives, not by what is on trial."""
    if jax.process_count() == 1:
        return np.asarray(value)[None]
    return multihost_utils.process_allgather(np.asarray(value))


class ExchangeChecks:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._mesh, self._axis = workspace.mesh, workspace.axis_name
        # Whose data arrives from each rank. Looped back, it is always rank 0's own.
        self._senders = [0 if workspace.is_loopback else rank for rank in range(workspace.ranks)]
        self._stress: Callable[..., Any] | None = None
        self._stress_runs = 0

    def accuracy(self) -> Accuracy:
        """The fused call, with open and with finished sums, against NumPy in float64."""
        cases = [self._random_operands(tokens) for tokens in CHECKED_TOKENS]

        def call_all(cases: list[_Operands]) -> Any:
            results = []
            for case in map(self._own, cases):
                for x in (_open_sum(case), case.shared):
                    results.append(jnp.stack(self._tail(x, case, self._workspace)))
            own = self._own(cases[-1]).route_weights
            return results, all_gather(own, workspace=self._workspace)

        results, gathered = self._fetch(self._compile(call_all, cases)(self._place(cases)))
        expected = [self._expected(case, routed) for case in cases for routed in (True, False)]
        errors = [
            np.max(np.abs(got - want) / (np.abs(want) + want.std(-1, keepdims=True)))
            for got, want in zip((each.astype(np.float64) for each in results), expected)
        ]
        bits = np.concatenate([each.view(np.uint16).reshape(len(each), -1) for each in results], 1)
        digests = from_all_processes(bits @ np.arange(1, bits.shape[1] + 1, dtype=np.uint32))
        is_exact = np.all(gathered == cases[-1].route_weights[self._senders])
        return Accuracy(
            float(from_all_processes(np.max(errors)).max()),
            bool(np.all(digests == digests.flat[0])),
            bool(from_all_processes(is_exact).all()),
        )

    def stress(self, runs: int) -> tuple[int, int]:
        """Calls back to back with changing sizes and data. Returns the calls and wrong values."""

        def pattern(tokens: int, seed: jax.Array, rank: Any) -> jax.Array:
            return _pattern((tokens, self._workspace.hidden_size), seed, rank)

        def count_wrong(run: jax.Array) -> jax.Array:
            wrong = jnp.int32(0)
            for call, tokens in enumerate(_STRESS_TOKENS):
                seed = run * len(_STRESS_TOKENS) + call
                own = pattern(tokens, seed, jax.lax.axis_index(self._axis))
                _, total = fused_allreduce_rms_norm(
                    own, jnp.zeros_like(own), jnp.ones(own.shape[1]), workspace=self._workspace
                )
                wrong += jnp.sum(total != sum(pattern(tokens, seed, r) for r in self._senders))
            return wrong

        self._stress = self._stress or self._compile(count_wrong, np.uint32(0))
        first, self._stress_runs = self._stress_runs, self._stress_runs + runs
        counts = self._fetch([self._stress(np.uint32(first + run)) for run in range(runs)])
        return runs * len(_STRESS_TOKENS), int(from_all_processes(np.sum(counts)).sum())

    def microseconds(self, tokens: int, repeats: int) -> tuple[float, float]:
        """The time of one whole MoE tail: by the fused call, and by XLA alone."""
        operands = self._random_operands(tokens)
        # With equal routes in every call, XLA would finalize only once.
        routes = [(operands.routes[0] + call) % _ROWS for call in range(_TIMED_CALLS)]
        own = _Operands(*(array[0] for array in operands))

        def chain(workspace: Workspace | None, arguments: Any) -> jax.Array:
            case, all_routes = arguments
            for each in all_routes:
                x = _open_sum(case._replace(routes=each))
                normed, residual = self._tail(x, case, workspace)
                case = case._replace(shared=normed, residual=residual)
            return normed

        arguments = self._place((own, routes))
        programs = [
            self._compile(functools.partial(chain, workspace), arguments)
            for workspace in (self._workspace, None)
        ]
        seconds = np.zeros((4, len(programs)))
        for attempt, which in np.ndindex(seconds.shape):
            started = time.perf_counter()
            jax.block_until_ready([programs[which](arguments) for _ in range(repeats)])
            seconds[attempt, which] = time.perf_counter() - started
        self._workspace.check()
        ours, xla = np.median(seconds[1:], axis=0) / (repeats * _TIMED_CALLS) * 1e6
        return float(ours), float(xla)

    def _tail(self, x: Any, case: _Operands, workspace: Workspace | None) -> Any:
        return fused_allreduce_rms_norm(
            x, case.residual, case.norm_weight, eps=_EPS, axis_name=self._axis, workspace=workspace
        )

    def _random_operands(self, tokens: int) -> _Operands:
        """All ranks' operands, the same in every process. The rank is on axis 0."""
        rng, ranks = np.random.default_rng(tokens), self._workspace.ranks
        hidden = self._workspace.hidden_size

        def values(*shape: int) -> np.ndarray:
            return (rng.random((*shape, hidden), np.float32) - 0.5).astype(jnp.bfloat16)

        return _Operands(
            rows=values(ranks, _ROWS),
            route_weights=rng.random((ranks, tokens, _TOP_K), np.float32) / 4,
            routes=rng.integers(-1, _ROWS, (ranks, tokens, _TOP_K), np.int32),
            shared=values(ranks, tokens),
            residual=values(1, tokens).repeat(ranks, axis=0),
            norm_weight=1 + values(1).astype(np.float32).repeat(ranks, axis=0),
        )

    def _expected(self, case: _Operands, routed: bool) -> np.ndarray:
        total = case.residual[0].astype(np.float64)
        for rank in self._senders:
            total += case.shared[rank].astype(np.float64)
            if routed:
                weights = _SCALE * case.route_weights[rank] * (case.routes[rank] >= 0)
                picked = case.rows[rank][case.routes[rank]].astype(np.float64)
                total += np.einsum("tk,tkh->th", weights, picked)
        scale = (np.mean(total**2, axis=1, keepdims=True) + _EPS) ** -0.5
        return np.stack([total * scale * case.norm_weight[0], total])

    def _own(self, case: _Operands) -> _Operands:
        return _Operands(*(array[jax.lax.axis_index(self._axis)] for array in case))

    def _place(self, arrays: Any) -> Any:
        everywhere = NamedSharding(self._mesh, PartitionSpec())
        return jax.tree.map(
            lambda array: jax.make_array_from_callback(array.shape, everywhere, array.__getitem__),
            arrays,
        )

    def _compile(self, function: Callable[[Any], Any], example: Any) -> Callable[..., Any]:
        """Every device gets the whole argument, and keeps its own results."""
        sharded = jax.shard_map(
            lambda argument: jax.tree.map(lambda result: result[None], function(argument)),
            mesh=self._mesh,
            in_specs=PartitionSpec(),
            out_specs=PartitionSpec(self._mesh.axis_names),
            check_vma=False,
        )
        compiled = jax.jit(sharded).lower(example).compile()
        from_all_processes(0)  # No rank may wait in an exchange while another still compiles.
        return compiled

    def _fetch(self, results: Any) -> Any:
        """The results of this process's devices, stacked."""
        fetched = jax.tree.map(
            lambda array: np.concatenate([shard.data for shard in array.addressable_shards]),
            results,
        )
        self._workspace.check()
        return fetched


def repeat_all_reduce(
    mesh: Mesh, axis: str, shape: tuple[int, int], calls: int
) -> tuple[int, float]:
    """XLA's all-reduce, and the exchanges of a split step. Returns wrong values and the time."""
    ranks = mesh.shape[axis]
    split = TokenSplit(axis, ranks, shape[0])

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=PartitionSpec(), out_specs=PartitionSpec(), check_vma=False)
    def count_wrong(seed: jax.Array) -> jax.Array:
        every = [split.deal(_pattern(shape, seed, rank)) for rank in range(ranks)]
        own, total = split.deal(_pattern(shape, seed, jax.lax.axis_index(axis))), sum(every)
        return (
            jnp.sum(jax.lax.psum(own, axis) != total)
            + jnp.sum(split.gather(split.sum(own)) != total)
            + jnp.sum(split.by_token(own) != jnp.stack([split.own(x) for x in every]))
        )

    counts = [jax.block_until_ready(count_wrong(np.uint32(calls)))]  # This one sets the links up.
    started = time.perf_counter()
    counts += jax.block_until_ready([count_wrong(np.uint32(call)) for call in range(calls)])
    seconds = (time.perf_counter() - started) / calls
    wrong = sum(int(shard.data) for count in counts for shard in count.addressable_shards)
    return int(from_all_processes(np.float32(wrong)).sum()), seconds


def _pattern(shape: tuple[int, int], seed: jax.Array, rank: Any) -> jax.Array:
    """Whole numbers below 16, so that every sum is exact and every bit can be checked."""
    places = jnp.arange(shape[0] * shape[1], dtype=jnp.uint32)
    mixed = (places + seed) * (jnp.uint32(rank) * 40502 + np.uint32(2654435761))
    return (mixed >> 28).astype(jnp.bfloat16).reshape(shape)


def _open_sum(case: _Operands) -> MoEOutput:
    routed = UnfinalizedMoEOutput(case.rows, case.route_weights, case.routes)
    return MoEOutput(routed, case.shared, _SCALE)
