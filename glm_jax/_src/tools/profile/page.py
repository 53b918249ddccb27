"""The profile as one HTML page that loads nothing else."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import jinja2

from glm_jax._src.tools.profile.comparison import Comparison
from glm_jax._src.tools.profile.hlo_schedule import STAGES
from glm_jax._src.tools.profile.tail_summary import Launch

_COLORS = dict(zip(STAGES.values(), ["#e69f00", "#009e73", "#0072b2", "#cc79a7"]))


def render_page(
    comparisons: Sequence[Comparison], setting: str, caveat: str | None, *, judge: bool
) -> str:
    """With `judge`, the page says in words whether fusing was faster."""
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters |= {"fill": _fill, "short_name": _short_name, "end_to_end": _end_to_end}
    template = environment.from_string(Path(__file__).with_name("page.html").read_text("utf-8"))
    return template.render(
        comparisons=comparisons, setting=setting, caveat=caveat, judge=judge, colors=_COLORS
    )


def _end_to_end(launches: Sequence[Launch]) -> Iterator[Launch]:
    """A kernel that started early, to overlap with the one before, is drawn from that one's end."""
    covered = 0.0
    for launch in launches:
        start = max(covered, launch.start_us)
        covered = max(start, launch.end_us)
        yield launch._replace(start_us=start, duration_us=covered - start)


def _fill(stages: str) -> str:
    """A stripe for each stage, since the trace cannot divide a kernel's time among them."""
    colors = [_COLORS[stage] for stage in stages.split(" + ")]
    share = 100 / len(colors)
    stripes = (f"{color} {at * share:g}% {(at + 1) * share:g}%" for at, color in enumerate(colors))
    return f"linear-gradient({', '.join(stripes)})"


def _short_name(symbol: str) -> str:
    """A kernel's name without its namespace, template arguments and parameters."""
    name = re.split(r"[<(]", symbol.replace("(anonymous namespace)", ""))[0]
    return name.split("::")[-1].removeprefix("void ")
