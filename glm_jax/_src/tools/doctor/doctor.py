"""`glm-jax doctor`: checks the installation, the devices, the kernels and the links."""

import ctypes
import enum
import itertools
import platform
import textwrap
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import flax
import jax
import numpy as np
from jax.sharding import Mesh

from glm_jax._src import distributed
from glm_jax._src.core.engine_config import EngineConfig
from glm_jax._src.core.errors import ConfigError, GlmError, KernelUnavailableError
from glm_jax._src.ops import native
from glm_jax._src.ops.comm.workspace import Workspace
from glm_jax._src.ops.kernels import REFERENCE, choose_kernels
from glm_jax._src.runner.budget import available_bytes, plan_budget
from glm_jax._src.runner.layout import Layout
from glm_jax._src.tools.doctor import kernel_checks
from glm_jax._src.tools.doctor.exchange_checks import (
    ERROR_LIMIT,
    ExchangeChecks,
    from_all_processes,
)
from glm_jax._src.weights.placement import AXIS

_STRESS_SECONDS = 3.0
_WAIT_SECONDS = 20.0
# The demo model's rows are too short to say anything about the links.
_PUBLISHED_HIDDEN_SIZE = 6144
_AVOID_EXCHANGE = "Run with --disable-custom-all-reduce, and report this output as a bug."
_AVOID_KERNELS = (
    "Do not serve from this build on this GPU. Install glm-jax again with this machine's nvcc; "
    "if the failure stays, report this output as a bug. --dtype float32 avoids these kernels."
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
    advice: str = ""

    def __str__(self) -> str:
        lines = textwrap.wrap(self.detail, 72)
        if self.status in (Status.WARNING, Status.FAILED):
            lines += textwrap.wrap(f"What to do: {self.advice}", 72)
        return f"{self.status.value:<6}{self.subject:<22}" + f"\n{'':28}".join(lines)


class UnhealthyError(GlmError):
    """At least one of the doctor's checks failed."""


def run(config: EngineConfig, *, processes: bool) -> None:
    """Prints each finding as it comes, and raises at the end if any is a failure."""
    failed = []
    with distributed.start(config, processes=processes, make_runner=Doctor) as group:
        for finding in _examine(group.call):
            print(finding, flush=True)
            if finding.status is Status.FAILED:
                failed.append(finding.subject)
    if failed:
        raise UnhealthyError(f"{len(failed)} check(s) failed: {'; '.join(failed)}")
    print("No check failed.")


def _examine(on_all_ranks: Callable[[str], list[Finding]]) -> Iterator[Finding]:
    for check in ("installation", "memory", "kernels", "peer_access", "exchange", "links"):
        yield from on_all_ranks(check)


def _verdict(passed: bool, subject: str, detail: str, advice: str) -> Finding:
    return Finding(Status.OK if passed else Status.FAILED, subject, detail, advice)


class Doctor:
    """Every rank process has one. A finding covers all ranks, since only rank 0's is printed."""

    def __init__(self, config: EngineConfig, devices: np.ndarray) -> None:
        self._config, self._devices = config, devices
        self._mesh = Mesh(devices, ("stage", AXIS))
        self._on_gpu = devices.flat[0].platform == "gpu"
        self._layout = Layout.settle(config)
        self._workspace: Workspace | None = None

    def installation(self) -> list[Finding]:
        device = self._devices.flat[0]
        versions = f"{distributed.versions()}, jax {jax.__version__}, flax {flax.__version__}, "
        versions += f"Python {platform.python_version()} on {platform.machine()}"
        devices = f"{self._devices.size} rank(s) in {jax.process_count()} process(es) on "
        devices += ("one shared " if self._config.share_gpu else "") + device.device_kind
        if self._on_gpu:
            runtime = " ".join(device.client.platform_version.split())
            devices += f", compute capability {device.compute_capability}, {runtime}"
        findings = [
            Finding(Status.OK, "versions", versions),
            Finding(Status.OK, "devices", devices),
        ]
        try:
            if self._on_gpu:
                native.require_cuda("a GPU")
            build = "with the CUDA kernels" if native.has_cuda() else "for CPU only"
        except KernelUnavailableError as error:
            advice = "Install glm-jax again with a C++ compiler, and for GPUs nvcc, on the PATH."
            return [*findings, Finding(Status.FAILED, "build", str(error), advice)]
        return [*findings, Finding(Status.OK, "build", build)]

    def memory(self) -> list[Finding]:
        available = available_bytes(self._config, self._devices)
        try:
            budget = plan_budget(self._config, self._layout, available)
        except GlmError as error:
            advice = "Change the setting named above."
            if not isinstance(error, ConfigError):
                advice = "Download the checkpoint again."
            return [Finding(Status.FAILED, "model", str(error), advice)]
        detail = budget.describe()
        if available is None:
            detail += "; on CPU this is not held against the host's memory"
        return [Finding(Status.OK, "model", detail)]

    def kernels(self) -> list[Finding]:
        layout, device = self._layout, self._devices.flat[0]
        try:
            kernels = choose_kernels(layout.model, layout.ranks, layout.dtype, device.platform)
        except KernelUnavailableError:
            return [Finding(Status.SKIPPED, "model kernels", "this build has none")]
        if kernels is REFERENCE:
            detail = "on CPU, and in float32, the model runs on the references themselves"
            return [Finding(Status.SKIPPED, "model kernels", detail)]
        checks = kernel_checks.block_checks(self._layout)
        with ThreadPoolExecutor(3) as pool:  # Most of the time goes to compiling the references.
            findings = list(pool.map(self._check_kernel, checks, checks.values()))
        failed = from_all_processes([finding.status is Status.FAILED for finding in findings])
        for at, finding in enumerate(findings):
            if failed[:, at].any() and finding.status is Status.OK:
                detail = f"right here, but wrong in process {failed[:, at].argmax()}"
                findings[at] = finding._replace(status=Status.FAILED, detail=detail)
        return findings

    def _check_kernel(
        self, name: str, check: Callable[[], dict[str, kernel_checks.Deviation]]
    ) -> Finding:
        for device in self._mesh.local_devices:
            try:
                with jax.default_device(device):
                    deviations = check()
            except (GlmError, jax.errors.JaxRuntimeError) as error:
                return Finding(Status.FAILED, name, f"{device}: {error}"[:500], _AVOID_KERNELS)
            if wrong := [
                f"{what}: {found.error:.3g}, above the limit of {found.limit}"
                for what, found in deviations.items()
                if not found.error <= found.limit
            ]:
                return Finding(Status.FAILED, name, f"{device}: {'; '.join(wrong)}", _AVOID_KERNELS)
        errors = ", ".join(f"{what} {found.error:.1%}" for what, found in deviations.items())
        return Finding(Status.OK, name, f"against the reference: {errors}", _AVOID_KERNELS)

    def peer_access(self) -> list[Finding]:
        config = self._config
        if config.disable_custom_all_reduce:
            return [Finding(Status.SKIPPED, "exchange", "--disable-custom-all-reduce is set")]
        hidden = self._layout.model.hidden_size if config.model else _PUBLISHED_HIDDEN_SIZE
        loopback = config.tensor_parallel_size if config.single_rank else None
        pairs = self._pairs_without_access()
        try:
            self._workspace = Workspace(
                self._mesh, AXIS, hidden, timeout=_WAIT_SECONDS, loopback_ranks=loopback
            )
        except KernelUnavailableError as error:
            advice = (
                "Keep the ranks of a stage on one host, on GPUs that `nvidia-smi topo -p2p r` "
                "marks OK; a container needs --ipc=host. Or run with --disable-custom-all-reduce."
            )
            return [Finding(Status.FAILED, "peer access", "; ".join([str(error), *pairs]), advice)]
        detail = f"each of {self._workspace.ranks} rank(s) has mapped the memory of all the others"
        if config.single_rank:
            detail = "local buffers stand in for the peers"
        return [Finding(Status.OK, "peer access", detail)]

    def _pairs_without_access(self) -> list[str]:
        if not self._on_gpu or self._config.share_gpu:
            return []
        driver, answer = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(0)
        on_host = min(self._devices.size // self._config.nnodes, distributed.gpu_count())
        return [
            f"GPU {first} cannot reach GPU {second}"
            for first, second in itertools.combinations(range(on_host), 2)
            if driver.cuDeviceCanAccessPeer(ctypes.byref(answer), first, second) or not answer.value
        ]

    def exchange(self) -> list[Finding]:
        if self._workspace is None:
            return []
        checks = ExchangeChecks(self._workspace)
        error, ranks_agree, gathers_exactly = checks.accuracy()
        fused = f"largest error against float64 {error:.2%}, limit {ERROR_LIMIT:.2%}; "
        fused += "all ranks get the same bits" if ranks_agree else "the ranks' results differ"
        gathered = "exact" if gathers_exactly else "what arrived is not what was sent"

        calls, wrong = checks.stress(runs=1)
        deadline, runs = time.monotonic() + _STRESS_SECONDS, 1
        # Rank 0's clock decides, since all ranks must make the same calls.
        while from_all_processes(time.monotonic() < deadline)[0]:
            more_calls, more_wrong = checks.stress(runs := min(2 * runs, 256))
            calls, wrong = calls + more_calls, wrong + more_wrong
        stress = f"{wrong:,} wrong values in {calls:,} back-to-back calls of changing size"
        is_right = error <= ERROR_LIMIT and ranks_agree
        return [
            _verdict(is_right, "fused call", fused, _AVOID_EXCHANGE),
            _verdict(gathers_exactly, "all-gather", gathered, _AVOID_EXCHANGE),
            _verdict(not wrong, "stress", stress, _AVOID_EXCHANGE),
        ]

    def links(self) -> list[Finding]:
        if self._workspace is None:
            return []
        is_real = self._on_gpu and not self._config.share_gpu
        note = "" if is_real else "; ranks take turns here, so these times mean nothing"
        if self._workspace.mesh.shape[AXIS] == 1:
            note = "; one rank crosses no link"
        advice = (
            "Check that nothing else uses the GPUs, and with `nvidia-smi topo -m` that NVLink "
            "joins them. If so, compare with `glm-jax profile`, and consider "
            "--disable-custom-all-reduce."
        )
        checks, findings = ExchangeChecks(self._workspace), []
        for tokens in (4, 28) if is_real else (4,):
            ours, xla = checks.microseconds(tokens, repeats=100 if is_real else 1)
            detail = f"fused call {ours:,.1f} us, XLA's all-reduce and norm {xla:,.1f} us{note}"
            status = Status.WARNING if ours > xla and not note else Status.OK
            findings.append(Finding(status, f"time at {tokens} tokens", detail, advice))
        return findings

    def close(self) -> None:
        if self._workspace is not None:
            self._workspace.close()
