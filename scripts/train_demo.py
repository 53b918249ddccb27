"""Trains the built-in demo model from a seed, on generated data, and exports it as NVFP4."""

import argparse
import functools
import itertools
import multiprocessing
import os
import time
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path

import jax
import numpy as np
from demo_training import batches, export, optimizer, tasks, text

STEPS_PER_SHARD = 8
SHARDS = 256
DATA_WORKERS = 6
# Tuning matrix products would take longer than the training that it speeds up.
XLA_FLAGS = "--xla_gpu_autotune_level=0 --xla_gpu_enable_triton_gemm=false"


def training_batches(shards: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """Starts while later shards are still being made, and goes round again when they run out."""
    for shard in itertools.cycle(shards):
        yield from np.split(shard, STEPS_PER_SHARD, axis=1)


def describe(state: optimizer.State, held_out: np.ndarray) -> str:
    """Held-out figures with NVFP4 experts. A reply is right when all its tokens come first."""
    on_host = jax.device_get(state)
    phase = optimizer.phase_at(1.0)._replace(learning_rate=0.0)
    right: dict[str, list[bool]] = {task: [] for task in tasks.TASKS}
    reports = []
    for rows in np.split(held_out, STEPS_PER_SHARD, axis=1):
        # The training step, run on a copy, saves compiling a second program.
        reports.append(jax.device_get(optimizer.step(jax.device_put(on_host), rows, phase)[1]))
        batch = batches.Batch(*rows)
        for row, column in np.argwhere((batch.example > 0) & (batch.positions == 0)):
            wrong = reports[-1].wrong[row, batch.example[row] == batch.example[row, column]]
            right[list(tasks.TASKS)[batch.task[row, column]]].append(not wrong.any())
    mean = jax.tree.map(lambda *values: np.mean(values, axis=0), *reports)
    accuracy = " ".join(f"{task} {np.mean(marks):.3f}" for task, marks in right.items() if marks)
    losses = " ".join(f"{name} {value:.4f}" for name, value in mean.losses.items())
    return f"{accuracy}\n    acceptance {1 + mean.draft_rates.sum():.2f}, losses: {losses}"


def train(
    args: argparse.Namespace, data: Iterator[np.ndarray], held_out: np.ndarray, started: float
) -> optimizer.State:
    state = optimizer.initial_state(args.seed)
    describe(state, held_out)  # Compiles the step, which should not count as training time.
    compiled = time.monotonic()
    print(f"{compiled - started:.0f} s: compiled for {jax.devices()[0].device_kind}", flush=True)
    training_time = max(args.time_limit - (compiled - started), 1.0)
    in_flight: deque[jax.Array] = deque(maxlen=4)
    progress, reports = 0.0, 0
    for steps, rows in enumerate(data, start=1):
        state, report = optimizer.step(state, rows, optimizer.phase_at(progress))
        in_flight.append(report.draft_rates)
        in_flight[0].block_until_ready()  # Keeps the clock honest without draining the queue.
        progress = max(steps / args.steps, (time.monotonic() - compiled) / training_time)
        if int(progress * 8) > reports:
            reports = int(progress * 8)
            seconds = time.monotonic() - started
            print(f"{seconds:.0f} s, step {steps}: {describe(state, held_out)}", flush=True)
        if progress >= 1:
            break
    return state


def main() -> None:
    started = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="folder for the checkpoint")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=8000)
    parser.add_argument("--rows", type=int, default=64, help="rows of 256 tokens in a step")
    parser.add_argument(
        "--time-limit",
        type=float,
        default=540,
        help="seconds; on a slow device the schedule is compressed so as to end by then",
    )
    args = parser.parse_args()
    if min(args.steps, args.rows) < 1:
        parser.error("--steps and --rows must be at least 1")
    os.environ["XLA_FLAGS"] = f"{XLA_FLAGS} {os.environ.get('XLA_FLAGS', '')}"
    os.environ["TOKENIZERS_PARALLELISM"] = "false"

    tokenizer = text.train_tokenizer(args.seed)
    make_shard = functools.partial(
        batches.make_rows, tokenizer.to_str(), count=args.rows * STEPS_PER_SHARD, held_out=False
    )
    shards = min(SHARDS, -(-args.steps // STEPS_PER_SHARD))
    # JAX has started no threads yet, so forking is safe, and the workers need not import it again.
    with multiprocessing.get_context("fork").Pool(DATA_WORKERS) as pool:
        held_out = pool.apply_async(make_shard, [f"{args.seed} held out"], {"held_out": True})
        data = training_batches(pool.imap(make_shard, [f"{args.seed} {i}" for i in range(shards)]))
        state = train(args, data, held_out.get(), started)
    export.export(args.output, state.student.glm, tokenizer)
    print(f"{time.monotonic() - started:.0f} s: wrote {args.output}")


if __name__ == "__main__":
    main()
