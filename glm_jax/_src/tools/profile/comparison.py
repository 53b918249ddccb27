"""The profile's results, and the table that both the terminal and the page show."""

import dataclasses
import math
import statistics
from collections.abc import Callable, Sequence
from typing import Any, Self

from scipy import special

from glm_jax._src.tools.profile.tail_summary import TraceSummary

ROUNDS = 20


@dataclasses.dataclass(frozen=True)
class Estimate:
    """A mean over the rounds, and the half-width of its 95% confidence interval."""

    mean: float
    margin: float

    @classmethod
    def of(cls, rounds: Sequence[float]) -> Self:
        student_t = float(special.stdtrit(len(rounds) - 1, 0.975))
        margin = student_t * statistics.stdev(rounds) / math.sqrt(len(rounds))
        return cls(statistics.fmean(rounds), margin)

    @classmethod
    def of_change(cls, rounds: Sequence[float], baseline: Sequence[float]) -> Self:
        """In percent. Pairing the rounds cancels drift in the device's clock."""
        unit = statistics.fmean(baseline) / 100
        return cls.of([(ours - theirs) / unit for ours, theirs in zip(rounds, baseline)])


@dataclasses.dataclass(frozen=True)
class Variant:
    """One way of running the step."""

    step_ms: Estimate
    percent_over_unfused: Estimate
    peak_bytes: int
    scratch_bytes: int
    # The share of traced positions at which its likeliest token is the unfused step's.
    same_tokens: float
    trace: TraceSummary
    trace_folder: str


@dataclasses.dataclass(frozen=True)
class Comparison:
    """All variants at one number of requests and one context length."""

    requests: int
    context: int
    variants: dict[str, Variant]
    # The unfused step, timed a second time, against itself.
    noise_percent: Estimate

    @property
    def title(self) -> str:
        return f"{self.requests} request{'s' * (self.requests > 1)}, context {self.context:,}"

    @property
    def verdict(self) -> str:
        change, noise = self.variants["fused"].percent_over_unfused, self.noise_percent
        if abs(change.mean) <= max(change.margin, abs(noise.mean) + noise.margin):
            return "Fused and unfused differ by no more than the noise."
        direction = "less" if change.mean < 0 else "more"
        return f"The fused step takes {abs(change.mean):.2f}% {direction} time than the unfused."

    def as_row(self) -> dict[str, Any]:
        row = dataclasses.asdict(self)
        for variant in row["variants"].values():
            variant["trace"]["timeline"] = [one._asdict() for one in variant["trace"]["timeline"]]
        return row

    def table(self) -> list[list[str]]:
        """A heading row, then one row for each figure. Indented labels are parts of a whole."""

        def row(label: str, cell: Callable[[Variant], str]) -> list[str]:
            return [label, *map(cell, self.variants.values())]

        def stage_row(stages: str) -> list[str]:
            times = [each.trace.stage_us_per_layer.get(stages) for each in self.variants.values()]
            return [f"  {stages}", *("-" if time is None else f"{time:.2f}" for time in times)]

        def percent(change: Estimate) -> str:
            return f"{change.mean:+.2f} ± {change.margin:.2f}"

        traces = [variant.trace for variant in self.variants.values()]
        stages = dict.fromkeys(name for trace in traces for name in trace.stage_us_per_layer)
        changes = [
            "-" if name == "unfused" else percent(variant.percent_over_unfused)
            for name, variant in self.variants.items()
        ]
        noise = [
            percent(self.noise_percent) if name == "unfused" else "-" for name in self.variants
        ]
        return [
            ["", *self.variants],
            row("Kernels per MoE layer", lambda v: str(v.trace.kernels_per_layer)),
            row("  in its tail", lambda v: f"{v.trace.kernels_per_tail:.3g}"),
            row("Tail of a layer, us", lambda v: f"{sum(v.trace.stage_us_per_layer.values()):.2f}"),
            *map(stage_row, stages),
            row("All tails of the step, ms", lambda v: f"{v.trace.tail_ms:.3f}"),
            row("Rest of the step, ms", lambda v: f"{v.trace.rest_ms:.3f}"),
            row("Peak memory, MiB", lambda v: f"{v.peak_bytes / 2**20:,.1f}"),
            row("  of which scratch", lambda v: f"{v.scratch_bytes / 2**20:,.2f}"),
            row("Same top token as unfused", lambda v: f"{v.same_tokens:.0%}"),
            row("Untraced step, ms", lambda v: f"{v.step_ms.mean:.3f} ± {v.step_ms.margin:.3f}"),
            ["  against unfused, %", *changes],
            ["  noise: against itself, %", *noise],
        ]

    def as_text(self) -> str:
        table = self.table()
        table[0][0] = self.title
        widths = [max(map(len, column)) for column in zip(*table)]
        return "\n".join(
            label.ljust(widths[0]) + "".join(c.rjust(w + 3) for c, w in zip(cells, widths[1:]))
            for label, *cells in table
        )
