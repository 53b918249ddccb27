"""What a check reports."""

import enum
import textwrap
from collections.abc import Mapping
from typing import Any, NamedTuple

REPORT_IT = "Attach the file that `glm-jax doctor --json FILE` writes to a bug report."
AVOID_KERNELS = (
    "Do not serve from this build on this GPU. Install glm-jax again on this machine; "
    f"--dtype float32 avoids these kernels. {REPORT_IT}"
)


class Status(enum.Enum):
    OK = "ok"
    SKIPPED = "skip"
    WARNING = "warn"
    FAILED = "FAIL"


class Finding(NamedTuple):
    status: Status
    subject: str
    detail: str
    # Shown only with a warning or a failure.
    advice: str = ""
    # The numbers behind `detail`, for the JSON report.
    figures: Mapping[str, Any] = {}

    def __str__(self) -> str:
        lines = textwrap.wrap(self.detail, 72)
        if advice := self.as_row()["advice"]:
            lines += textwrap.wrap(f"What to do: {advice}", 72)
        return f"{self.status.value:<6}{self.subject:<22}" + f"\n{'':28}".join(lines)

    def as_row(self) -> dict[str, Any]:
        advice = self.advice if self.status in (Status.WARNING, Status.FAILED) else None
        return self._asdict() | {"status": self.status.name.lower(), "advice": advice}


def verdict(passed: bool, subject: str, detail: str, advice: str, **figures: Any) -> Finding:
    return Finding(Status.OK if passed else Status.FAILED, subject, detail, advice, figures)


def caution(passed: bool, subject: str, detail: str, advice: str, **figures: Any) -> Finding:
    """For what makes the machine slow, and not wrong."""
    return Finding(Status.OK if passed else Status.WARNING, subject, detail, advice, figures)


def skipped(subject: str, why: str) -> Finding:
    return Finding(Status.SKIPPED, subject, why)
