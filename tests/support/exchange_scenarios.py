"""Checks of the exchange that hold on any mesh: virtual devices, CPU processes or GPU processes."""

import dataclasses
import itertools
import os
import signal
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from glm_jax import Workspace, fused_allreduce_rms_norm
from glm_jax._src.core.errors import RankError
from glm_jax._src.ops.comm.all_gather import all_gather
from tests.support.exchange import (
    EPS,
    Case,
    assert_close,
    bits,
    check_case,
    count_fused_calls,
    local,
    per_rank,
    place,
    random_case,
    tail,
)


def unfinalized_output_equals_the_steps_done_one_by_one(mesh):
    for hidden in (2048, 6144):
        with Workspace(mesh, "tp", hidden) as workspace:
            for tokens in (1, 4, 64):
                case = random_case(mesh.size, tokens, hidden)
                check_case(mesh, workspace, case)
                check_case(mesh, None, case)


def every_type_width_and_top_k_is_right(mesh):
    bf16, f32 = jnp.bfloat16, jnp.float32
    # Part of a warp; warps that do not divide among blocks; rows too long for one block.
    for hidden, tokens, dtype, weights, top_k in [
        (64, 128, f32, f32, 8),
        (448, 5, bf16, bf16, 8),
        (3648, 3, bf16, bf16, 3),
        (7168, 70, f32, f32, 1),
    ]:
        case = random_case(mesh.size, tokens, hidden, dtype, weights=weights, top_k=top_k)
        with Workspace(mesh, "tp", hidden) as workspace:
            check_case(mesh, workspace, case)


def routes_out_of_range_are_ignored(mesh):
    case = random_case(mesh.size, 4, 256)
    absent = case.routes < 0
    odd_ones = [case.rows.shape[1], -2, 2**31 - 1, -(2**31)]
    case.routes[absent] = np.resize(odd_ones, absent.sum())
    with Workspace(mesh, "tp", 256) as workspace:
        check_case(mesh, workspace, case)
    check_case(mesh, None, case)


def awkward_bit_patterns_neither_hang_nor_spoil_the_next_call(mesh):
    """Negative zero, subnormals, NaN, Inf and the "not arrived" mark, in even and odd lanes."""
    narrow = [0x8000, 0x8001, 0x807F, 0x7FC0, 0x7F80, 0xFF80, 0xFFFF]
    wide = [0x80000000, 0x80000001, 0x7FC00000, 0x7F800000, 0xFFFFFFFF, 0xFFFFFFFE]
    with Workspace(mesh, "tp", 64, timeout=30) as workspace:
        for dtype, patterns in ((jnp.bfloat16, narrow), (jnp.float32, wide)):
            x = np.zeros((mesh.size, len(patterns), 64), dtype)
            for token, pattern in enumerate(patterns):
                bits(x)[-1, token, [2, 5, 8, 9]] = pattern
            x[0, :, 20] = 1
            function = per_rank(
                mesh,
                lambda x: fused_allreduce_rms_norm(
                    x, jnp.zeros_like(x), jnp.ones(64), workspace=workspace
                ),
            )
            _, sums = local(function(place(mesh, x)))
            with np.errstate(invalid="ignore"):
                expected = x.astype(np.float64).sum(axis=0)
                for total in sums:
                    np.testing.assert_array_equal(total.astype(np.float64), expected)

        # A float32 sum of -2**-140, which rounds to -0 on the wire.
        case = random_case(mesh.size, 7, 64)
        tiny = dataclasses.replace(
            case,
            rows=np.full_like(case.rows, -(2.0**-100)),
            route_weights=np.full_like(case.route_weights, 2.0**-44),
            shared=np.zeros_like(case.shared),
        )
        _, sums = local(tail(mesh, workspace)(place(mesh, tiny)))
        assert (bits(sums) == bits(case.residual[0])).all()
        for _ in range(2):
            check_case(mesh, workspace, case)


def routed_scale_applies_once_and_not_to_the_shared_expert(mesh):
    with Workspace(mesh, "tp", 64) as workspace:
        for tokens in (128, 129):

            def full(shape, value, dtype=jnp.bfloat16):
                return np.full((mesh.size, *shape), value, dtype)

            case = Case(
                rows=full((8, 64), 1),
                route_weights=full((tokens, 8), 1 / 8),
                routes=full((tokens, 8), np.arange(8), np.int32),
                shared=full((tokens, 64), 1),
                residual=full((tokens, 64), 3),
                norm_weight=full((64,), 1.5, np.float32),
            )
            normed, residual = check_case(mesh, workspace, case)
            assert (residual == 3 + 3.5 * mesh.size).all()
            # Float32 norm weights beside BF16 activations.
            assert (normed == 1.5).all()


def ranks_sum_in_float32(mesh):
    """Each later term is under half a BF16 step of the first, and is lost if sums are rounded."""
    x = np.full((mesh.size, 1, 64), 0.75, jnp.bfloat16)
    x[0] = 256
    with Workspace(mesh, "tp", 64) as workspace:
        function = per_rank(
            mesh,
            lambda x: fused_allreduce_rms_norm(
                x, jnp.full_like(x, -256), jnp.ones(64), workspace=workspace
            ),
        )
        assert (local(function(place(mesh, x)))[1] == 0.75 * (mesh.size - 1)).all()


def two_workspaces_keep_devices_and_each_other_apart(mesh):
    x = np.arange(1, mesh.size + 1, dtype=np.float32)[:, None, None] * np.ones((2, 64), np.float32)
    with Workspace(mesh, "tp", 64) as first, Workspace(mesh, "tp", 64) as second:

        def summing(workspace):
            return per_rank(
                mesh,
                lambda x: fused_allreduce_rms_norm(x, 0 * x, jnp.ones(64), workspace=workspace)[1],
            )

        assert first.id != second.id
        one, other = summing(first), summing(second)
        results = [one(place(mesh, x)), other(place(mesh, 100 * x))]
        assert (local(results[0]) == x.sum(axis=0)).all()
        assert (local(results[1]) == 100 * x.sum(axis=0)).all()
        first.close()
        assert (local(other(place(mesh, x))) == x.sum(axis=0)).all()


def all_gather_keeps_every_bit(mesh):
    rng = np.random.default_rng(0)
    # Many rounds; a size that is no multiple of 16 bytes; one that reads as "not arrived".
    arrays = [
        rng.integers(0, 2**32, (mesh.size, 24, 38720), np.uint32).view(np.float32),
        rng.integers(-9, 9, (mesh.size, 3, 2), np.int32),
        np.full((mesh.size, 2, 2), -1, np.int32),
    ]
    with Workspace(mesh, "tp", 64) as workspace:
        for chosen in (workspace, None):
            function = per_rank(
                mesh,
                lambda arrays, chosen=chosen: [
                    all_gather(array, axis_name="tp", workspace=chosen) for array in arrays
                ],
            )
            for gathered, array in zip(local(function(place(mesh, arrays))), arrays, strict=True):
                assert gathered.shape[1:] == array.shape
                assert (bits(gathered) == bits(array)).all()
        workspace.check()


def _dawdle(x, rounds):
    """`x`, after a time that grows with `rounds`."""
    wasted = jax.lax.fori_loop(0, rounds, lambda _, value: jnp.sin(value), jnp.float32(1))
    return x + (wasted > 2).astype(x.dtype)


def ranks_stay_in_step_as_sizes_and_paths_alternate(mesh, calls=100, loopback_ranks=None):
    """Fresh data and no host sync. 129 rows take `psum`. The sums are small integers, so exact."""
    sizes = (128, 1, 129, 4, 28)
    with Workspace(mesh, "tp", 64, loopback_ranks=loopback_ranks) as workspace:
        senders = [0] * loopback_ranks if loopback_ranks else range(mesh.size)

        def data(cycle, rank, rows):
            index = jax.lax.iota(jnp.int32, rows * 64).reshape(rows, 64)
            return (((index * (rank + 3) + cycle * 7 + rows) & 31) - 16).astype(jnp.bfloat16)

        def run_cycle(state):
            cycle, wrong, checksum = state
            rank, noise = jax.lax.axis_index("tp"), (cycle * 40503 >> 3) % 1024
            for turn, rows in enumerate(sizes):
                x = data(cycle, rank, rows)
                if mesh.size > 1:
                    is_late = (noise % mesh.size == rank) & (noise // 8 % len(sizes) == turn)
                    x = _dawdle(x, is_late * (noise // 32))
                # The residual depends on the call before, also across the two paths.
                residual = data(cycle, 9, rows) + wrong.astype(x.dtype)
                normed, total = fused_allreduce_rms_norm(
                    x, residual, jnp.ones(64), workspace=workspace
                )
                expected = residual + sum(data(cycle, sender, rows) for sender in senders)
                wrong += (total != expected).sum()
                checksum += jax.lax.bitcast_convert_type(normed, jnp.uint16).sum(dtype=jnp.uint32)
            return cycle + 1, wrong, checksum

        step = per_rank(mesh, run_cycle)
        zeros = [np.zeros(mesh.size, dtype) for dtype in (np.int32, np.int32, np.uint32)]
        state = place(mesh, tuple(zeros))
        for _ in range(calls // len(sizes)):
            state = step(state)
        cycles, wrong, _ = local(state)
        assert (cycles == calls // len(sizes)).all()
        assert (wrong == 0).all()
        checksums = local(per_rank(mesh, lambda sum_: all_gather(sum_, axis_name="tp"))(state[2]))
        assert len(set(checksums.flat)) == 1
        workspace.check()


def the_next_kernel_reads_finished_output(mesh):
    """Six calls and matmuls make one CUDA graph. Each finds the one before's stale data."""
    hidden = 2048
    rng = np.random.default_rng(1)
    # A signed permutation, so that the product is exact however it is computed.
    matrix = rng.permutation(np.diag(rng.choice([-1, 1], hidden))).astype(jnp.bfloat16)
    matrix = place(mesh, np.stack([matrix] * mesh.size))
    with Workspace(mesh, "tp", hidden) as workspace:

        def exchange(x, residual):
            return fused_allreduce_rms_norm(x, residual, jnp.ones(hidden), workspace=workspace)

        def chain(x, residual, matrix):
            for _ in range(6):
                normed, residual = exchange(x, residual)
                x = normed @ matrix
            return x

        chained, single = per_rank(mesh, chain), per_rank(mesh, exchange)
        multiply = per_rank(mesh, jnp.matmul)
        for rows in (1, 4):
            case = random_case(mesh.size, rows, hidden)
            start = x, residual = place(mesh, (case.shared, case.residual))
            for _ in range(6):
                normed, residual = jax.block_until_ready(single(x, residual))
                x = jax.block_until_ready(multiply(normed, matrix))
            assert np.isfinite(local(x)).all()
            for _ in range(2):
                # Leaves NaN in every buffer that the next run reuses.
                assert np.isnan(local(chained(start[0] * jnp.nan, start[1], matrix))).all()
                assert (bits(local(chained(*start, matrix))) == bits(local(x))).all()


def a_rank_that_starts_late_is_waited_for(mesh):
    """The last rank is late to set-up, and to its first call, while a host copy is in flight."""
    late = mesh.size - 1
    if jax.process_index() == late:
        time.sleep(0.5)

    def hold_back(rank):
        time.sleep(2 if rank == late else 0)
        return np.float32(0)

    case = random_case(mesh.size, 4, 256, jnp.float32)
    with Workspace(mesh, "tp", 256) as workspace:

        def first_call(case):
            zero = jax.pure_callback(hold_back, jnp.float32(0), jax.lax.axis_index("tp"))
            return fused_allreduce_rms_norm(
                case.shared + zero, case.residual, case.norm_weight, workspace=workspace
            )

        pending = per_rank(mesh, first_call)(place(mesh, case))
        copied = place(mesh, np.ones((mesh.size, 1 << 22), np.float32))
        expected = case.shared.sum(axis=0, dtype=np.float64) + case.residual[0]
        normed, total = local(pending)
        assert_close(total, expected)
        scale = (np.mean(expected**2, axis=1, keepdims=True) + EPS) ** -0.5
        assert_close(normed, expected * scale * case.norm_weight[0])
        assert local(copied).all()
        workspace.check()


def a_skipped_call_is_reported_by_name_and_poisons_all_later_ones(mesh):
    skipper = mesh.size - 1
    ranks = place(mesh, np.arange(mesh.size, dtype=np.int32))
    x = place(mesh, np.ones((mesh.size, 4, 256), np.float32))
    meet = per_rank(mesh, lambda x: jax.lax.psum(x, "tp"))
    calls = {
        "reduce": lambda x, workspace: fused_allreduce_rms_norm(
            x, x, jnp.ones(256), workspace=workspace
        )[1],
        "gather": lambda x, workspace: all_gather(x, workspace=workspace).sum(axis=0),
    }
    for first, second in itertools.permutations(calls.values()):
        with Workspace(mesh, "tp", 256, timeout=1.5) as workspace:

            def skip(x, rank, first=first, workspace=workspace):
                return jax.lax.cond(rank == skipper, lambda: x, lambda: first(x, workspace))

            def carry_on(x, first=first, second=second, workspace=workspace):
                # Were each to wait out the timeout, these would take ten minutes.
                return jax.lax.fori_loop(
                    0, 200, lambda _, y: second(x, workspace) + first(x, workspace), x
                )

            skipping = per_rank(mesh, skip).lower(x, ranks).compile()
            jax.block_until_ready(meet(x))
            for rank, result in zip(local(ranks), local(skipping(x, ranks)), strict=True):
                assert rank == skipper or np.isnan(result).all()
            jax.block_until_ready(meet(x))
            assert np.isnan(local(per_rank(mesh, carry_on)(x))).all()
            # The skipper too learns that it was the one.
            with pytest.raises(RankError, match=rf"^rank {skipper} did not answer within 1.5 s"):
                workspace.check()


def a_rank_that_skips_a_call_and_runs_ahead_gets_the_blame(mesh):
    """It waits in the all-gather for all the others, while they wait for it."""
    skipper = mesh.size - 1
    ranks = place(mesh, np.arange(mesh.size, dtype=np.int32))
    x = place(mesh, np.ones((mesh.size, 4, 256), np.float32))
    with Workspace(mesh, "tp", 256, timeout=2) as workspace:

        def step(x, rank):
            def call():
                return fused_allreduce_rms_norm(x, x, jnp.ones(256), workspace=workspace)[0]

            return all_gather(jax.lax.cond(rank == skipper, lambda: x, call), workspace=workspace)

        compiled = per_rank(mesh, step).lower(x, ranks).compile()
        jax.block_until_ready(per_rank(mesh, lambda x: jax.lax.psum(x, "tp"))(x))
        assert np.isnan(local(compiled(x, ranks))).all()
        with pytest.raises(RankError, match=rf"^rank {skipper} did not answer"):
            workspace.check()


def rank_2_is_killed(mesh):
    """Never returns."""
    workspace = Workspace(mesh, "tp", 256, timeout=2)
    case = place(mesh, random_case(mesh.size, 4, 256))
    compiled = tail(mesh, workspace).lower(case).compile()
    assert count_fused_calls(compiled) == 1
    jax.block_until_ready(per_rank(mesh, lambda x: jax.lax.psum(x, "tp"))(case.norm_weight))
    for step in itertools.count():
        if step == 3 and jax.process_index() == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        jax.block_until_ready(compiled(case))
        workspace.check()
        print("finished step", step, flush=True)
