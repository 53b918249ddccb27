"""The settings that jax must start with, and the grid of devices that a job runs on."""

from __future__ import annotations

import ctypes
import importlib.metadata
import importlib.util
import logging
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from glm_jax._src.core.cache_repair import repair_compile_cache
from glm_jax._src.core.engine_config import EngineConfig
from glm_jax._src.core.errors import ConfigError
from glm_jax._src.core.xla_settings import set_xla_flags
from glm_jax._src.distributed import affinity, nccl

if TYPE_CHECKING:
    import jax

logger = logging.getLogger(__name__)

# How long the ranks of a job may take to find each other.
JOIN_SECONDS = 600

# Devices cannot be added later, so leave room for a larger engine in the same process.
_MIN_VIRTUAL_DEVICES = 8

# NCCL refuses two ranks on one GPU, unless it takes them for hosts that are linked by sockets.
_NCCL_ON_ONE_GPU = {
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_P2P_DISABLE": "1",
    "NCCL_SHM_DISABLE": "1",
    "NCCL_IB_DISABLE": "1",
    "NCCL_NVLS_ENABLE": "0",
}


def grid_shape(config: EngineConfig) -> tuple[int, int]:
    """Pipeline stages, and the ranks that really run in each."""
    return config.pipeline_parallel_size, 1 if config.single_rank else config.tensor_parallel_size


def rank_count(config: EngineConfig) -> int:
    stages, ranks = grid_shape(config)
    return stages * ranks


def ranks_per_host(config: EngineConfig) -> int:
    count, rest = divmod(rank_count(config), config.nnodes)
    if rest:
        raise ConfigError(
            f"--nnodes {config.nnodes} does not divide the {rank_count(config)} rank(s) of "
            "--tensor-parallel-size times --pipeline-parallel-size"
        )
    return count


def gpu_count() -> int:
    """The GPUs that jax will find on this host, asked without starting jax."""
    platforms = os.environ.get("JAX_PLATFORMS") or "cuda"
    has_plugin = any(importlib.util.find_spec(f"jax_cuda{major}_plugin") for major in (12, 13))
    if not has_plugin or platforms.split(",")[0] not in ("cuda", "gpu"):
        return 0
    return _driver_gpu_count()


def _driver_gpu_count() -> int:
    _load_kernels_eagerly()
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int(0)
    failed = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    return 0 if failed else count.value


def require_gpus(config: EngineConfig, found: int) -> None:
    needed = 1 if config.share_gpu else ranks_per_host(config)
    if 0 < found < needed:
        raise ConfigError(
            f"{needed} ranks on this host need {needed} GPUs, and it has {found}; "
            "--share-gpu checks results on one GPU, and --single-rank times one rank"
        )
    if found and rank_count(config) > 1:
        nccl.require_safe_version()


def _warn_of_idle_gpus() -> None:
    if os.environ.get("JAX_PLATFORMS") != "cpu" and (count := _driver_gpu_count()):
        logger.warning(
            "This machine has %d GPU(s), and the model will run on its CPU. To use them, run "
            'GLM_JAX_CUDA=ON pip install ".[cuda13]"; to hide this, set JAX_PLATFORMS=cpu.',
            count,
        )


def prepare_jax(config: EngineConfig) -> None:
    """Sets what jax reads as it starts. Whatever the user has set already stays."""
    _load_kernels_eagerly()
    set_xla_flags()
    fraction = config.gpu_memory_utilization
    if config.share_gpu:
        fraction /= ranks_per_host(config)
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if "XLA_CLIENT_MEM_FRACTION" not in os.environ:
        os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", f"{fraction:.4f}")
    _use_compile_cache()


def compile_cache_folder() -> Path:
    """One folder for each pair of versions, so that an upgrade's leftovers are plain to see."""
    root = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    return root / "glm-jax" / versions().replace(", ", "_").replace(" ", "-")


def versions() -> str:
    """What must be equal on every host."""
    found = []
    for package in ("glm-jax", "jaxlib"):
        try:
            found.append(f"{package} {importlib.metadata.version(package)}")
        except importlib.metadata.PackageNotFoundError:
            found.append(f"{package} source")
    return ", ".join(found)


def local_grid(config: EngineConfig, mesh: jax.sharding.Mesh | None) -> np.ndarray:
    """This process's devices, or the caller's, as [pipeline stages, tensor-parallel ranks]."""
    import jax

    needed = rank_count(config)
    if mesh is not None:
        if mesh.size != needed or mesh.is_multi_process:
            raise ConfigError(
                f"the mesh must hold {needed} device(s) of this process, tensor_parallel_size "
                f"times pipeline_parallel_size; it holds {len(mesh.local_devices)} of {mesh.size}"
            )
        _use_compile_cache()
        return mesh.devices.reshape(grid_shape(config))

    prepare_jax(config)
    by_flag = re.search(r"host_platform_device_count=(\d+)", os.environ["XLA_FLAGS"])
    wanted = max(needed, _MIN_VIRTUAL_DEVICES, int(by_flag[1]) if by_flag else 0)
    if jax.config.values["jax_num_cpu_devices"] < needed:
        try:
            jax.config.update("jax_num_cpu_devices", wanted)
        except RuntimeError:
            logger.debug("jax has started already, so its devices stay as they are")
    devices = jax.local_devices()
    if devices[0].platform == "cpu":
        _warn_of_idle_gpus()
    else:
        require_gpus(config, len(devices))
    if len(devices) < needed:
        raise ConfigError(
            f"{needed} ranks need {needed} devices, and jax has started with {len(devices)}; "
            f"make the engine before any jax array, or set JAX_NUM_CPU_DEVICES={needed}"
        )
    return np.array(devices[:needed]).reshape(grid_shape(config))


def join_grid(config: EngineConfig, rank: int, coordinator: str) -> np.ndarray:
    """Makes this process one rank of `jax.distributed`, and returns the devices of all ranks."""
    if config.share_gpu:
        os.environ.update(_NCCL_ON_ONE_GPU, NCCL_HOSTID=f"glm-jax-rank-{rank}")
    elif gpu_count():
        affinity.bind_to_gpu(rank % ranks_per_host(config))
    prepare_jax(config)
    set_xla_flags(between_processes=True)

    import jax

    try:
        jax.config.update("jax_num_cpu_devices", 1)
        # That service would swallow SIGTERM.
        jax.config.update("jax_enable_preemption_service", False)
        # Rank 0 reaches a program through other callers than the followers do. With that stack in
        # the program, the ranks' copies differ, and jax 0.12's CPU collectives never match up.
        jax.config.update("jax_traceback_in_locations_limit", 0)
        jax.distributed.initialize(
            coordinator,
            rank_count(config),
            rank,
            local_device_ids=[0 if config.share_gpu else rank % ranks_per_host(config)],
            initialization_timeout=JOIN_SECONDS,
            coordinator_bind_address=coordinator,
        )
    except RuntimeError as error:
        raise ConfigError(
            f"ranks as processes must start once, before this process uses jax ({error})"
        ) from error
    devices = sorted(jax.devices(), key=lambda device: device.process_index)
    if len(devices) != rank_count(config):
        raise ConfigError(
            f"{rank_count(config)} ranks found {len(devices)} {devices[0].platform} device(s); "
            "every host must have the same kind"
        )
    if devices[0].platform == "cpu":
        # In jax 0.12 a cached program's CPU collectives never meet those of the other ranks.
        jax.config.update("jax_enable_compilation_cache", False)
    return np.array(devices).reshape(grid_shape(config))


def is_in_grid() -> bool:
    import jax

    return jax.distributed.is_initialized()


def leave_grid() -> None:
    """Returns when every rank has called it."""
    import jax

    # On GPUs the runtime would warn of the calls that a clean shutdown cancels.
    jax.config.update("jax_logging_level", "ERROR")
    jax.distributed.shutdown()


def _load_kernels_eagerly() -> None:
    # Loading a kernel at its first launch can block in the driver while a peer's kernel waits.
    os.environ.setdefault("CUDA_MODULE_LOADING", "EAGER")


def _use_compile_cache() -> None:
    import jax
    from jax.experimental.compilation_cache import compilation_cache

    if chosen := jax.config.values["jax_compilation_cache_dir"]:
        repair_compile_cache(Path(chosen))
        return
    folder = compile_cache_folder()
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        logger.warning("Compiling without a cache: %s", error)
        return
    repair_compile_cache(folder)
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    # A program that has compiled anything has already looked for a cache, and found none.
    compilation_cache.reset_cache()
