"""The checks that every rank takes part in."""

import ctypes
import dataclasses
import itertools
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
from jax.sharding import Mesh

from glm_jax._src import distributed
from glm_jax._src.core.engine_config import EngineConfig
from glm_jax._src.core.errors import GlmError, KernelUnavailableError
from glm_jax._src.core.model_config import PAGE_SIZE
from glm_jax._src.ops.comm.workspace import Workspace
from glm_jax._src.ops.kernels import REFERENCE, choose_kernels
from glm_jax._src.runner.budget import Budget, available_bytes, plan_budget
from glm_jax._src.runner.layout import Layout
from glm_jax._src.runner.runner import Runner
from glm_jax._src.tools.bench.workload import GROWTH
from glm_jax._src.tools.doctor import host_checks, kernel_checks, speed_checks
from glm_jax._src.tools.doctor.exchange_checks import (
    ERROR_LIMIT,
    ExchangeChecks,
    from_all_processes,
    repeat_all_reduce,
)
from glm_jax._src.tools.doctor.findings import (
    AVOID_KERNELS,
    REPORT_IT,
    Finding,
    Status,
    caution,
    skipped,
    verdict,
)
from glm_jax._src.weights.placement import AXIS

_STRESS_SECONDS = 3.0
_WAIT_SECONDS = 20.0
# The demo model's rows are too short to say anything about the links.
_PUBLISHED_HIDDEN_SIZE = 6144
_AVOID_EXCHANGE = f"Run with --disable-custom-all-reduce. {REPORT_IT}"
ON_REFERENCES = "on CPU, and in float32, the model runs on the references themselves"
_TAKE_TURNS = "; ranks take turns here, so these times mean nothing"


class Examiner:
    """Every rank process has one. A finding covers all ranks, since only rank 0's is printed."""

    _budget: Budget
    # Once `load` has run.
    runner: Runner

    def __init__(self, config: EngineConfig, devices: np.ndarray) -> None:
        self._config, self._devices = config, devices
        self._mesh = Mesh(devices, ("stage", AXIS))
        self.on_gpu = devices.flat[0].platform == "gpu"
        self._layout = Layout.settle(config)
        self._is_at_speed = self.on_gpu and not config.share_gpu
        self._hidden = self._layout.model.hidden_size if config.model else _PUBLISHED_HIDDEN_SIZE
        self._workspace: Workspace | None = None

    def installation(self) -> list[Finding]:
        gpus = [device.local_hardware_id for device in self._mesh.local_devices if self.on_gpu]
        placement = host_checks.placement(self._config, gpus)
        return [*host_checks.installation(self._config, self._devices), placement]

    def memory(self) -> list[Finding]:
        available = available_bytes(self._config, self._devices)
        try:
            self._budget = plan_budget(self._config, self._layout, available)
        except GlmError as error:
            return [Finding(Status.FAILED, "model", str(error), "Change the setting named above.")]
        detail = self._budget.describe()
        if available is None:
            detail += "; on CPU this is not held against the host's memory"
        return [Finding(Status.OK, "model", detail)]

    def kernels(self) -> list[Finding]:
        layout, device = self._layout, self._devices.flat[0]
        try:
            kernels = choose_kernels(
                layout.model, layout.ranks, layout.dtype, device.platform, self._config.kernels
            )
        except KernelUnavailableError as error:
            advice = "This model cannot run in BF16 here. --dtype float32 needs no kernels."
            return [Finding(Status.FAILED, "model kernels", str(error), advice)]
        if kernels is REFERENCE:
            return [skipped("model kernels", ON_REFERENCES)]
        checks = kernel_checks.block_checks(layout, kernels)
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
                return Finding(Status.FAILED, name, f"{device}: {error}"[:500], AVOID_KERNELS)
            if wrong := [
                f"{what}: {found.error:.3g}, above the limit of {found.limit}"
                for what, found in deviations.items()
                if not found.error <= found.limit
            ]:
                return Finding(Status.FAILED, name, f"{device}: {'; '.join(wrong)}", AVOID_KERNELS)
        errors = ", ".join(f"{what} {found.error:.1%}" for what, found in deviations.items())
        return Finding(Status.OK, name, f"against the reference: {errors}", AVOID_KERNELS)

    def all_reduce(self) -> list[Finding]:
        if self._mesh.shape[AXIS] == 1:
            return [skipped("prefill all-reduce", "one rank has nothing to sum")]
        tokens, calls = (4096, 1000) if self._is_at_speed else (256, 4)
        tokens = self._config.max_num_batched_tokens or tokens
        wrong, seconds = repeat_all_reduce(self._mesh, AXIS, (tokens, self._hidden), calls)
        detail = (
            f"{wrong:,} wrong values in {calls:,} rounds of XLA's all-reduce, reduce-scatter, "
            f"all-gather and all-to-all of {tokens:,} tokens, each round {1e6 * seconds:,.0f} us "
            f"with its check{'' if self._is_at_speed else _TAKE_TURNS}"
        )
        advice = f"Do not serve. Try NCCL_NVLS_ENABLE=0, and a newer NCCL. {REPORT_IT}"
        return [verdict(not wrong, "prefill all-reduce", detail, advice, us=1e6 * seconds)]

    def peer_access(self) -> list[Finding]:
        config = self._config
        if config.disable_custom_all_reduce:
            return [skipped("exchange", "--disable-custom-all-reduce is set")]
        loopback = config.tensor_parallel_size if config.single_rank else None
        pairs = self._pairs_without_access()
        try:
            self._workspace = Workspace(
                self._mesh, AXIS, self._hidden, timeout=_WAIT_SECONDS, loopback_ranks=loopback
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
        if not self.on_gpu or self._config.share_gpu:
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
            verdict(is_right, "fused call", fused, _AVOID_EXCHANGE),
            verdict(gathers_exactly, "all-gather", gathered, _AVOID_EXCHANGE),
            verdict(not wrong, "stress", stress, _AVOID_EXCHANGE),
        ]

    def links(self) -> list[Finding]:
        if self._workspace is None:
            return []
        is_real = self._is_at_speed
        note = "" if is_real else _TAKE_TURNS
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
            subject, is_ahead = f"time at {tokens} tokens", bool(note) or ours <= xla
            findings.append(caution(is_ahead, subject, detail, advice, fused_us=ours, xla_us=xla))
        return findings

    def load(self, real_weights: bool) -> None:
        """For one request, with a small cache: the checks of the layers need the room."""
        length = min(self._budget.sizes.max_model_len, speed_checks.CONTEXT + GROWTH + PAGE_SIZE)
        config = dataclasses.replace(
            self._config,
            load_format="auto" if real_weights else "dummy",
            num_speculative_tokens=self._layout.drafts if real_weights else 0,
            synthetic_acceptance_length=None,
            max_num_seqs=1,
            max_model_len=length,
            kv_cache_tokens=length,
            kv_offloading_size=0,
        )
        self.runner = Runner(config, self._devices, warm_up=real_weights)

    def close(self) -> None:
        if hasattr(self, "runner"):
            self.runner.close()
        if self._workspace is not None:
            self._workspace.close()
