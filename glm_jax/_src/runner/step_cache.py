"""Keeps compiled steps on disk, under a key that needs no tracing.

jax's own cache is keyed by the lowered program, and tracing and lowering a deep model take most of
a start. This key is made of all that the program is made from: our sources, the versions, jax's
settings, the devices, and the caller's description of the step.
"""

import contextlib
import functools
import hashlib
import logging
import math
import os
import pickle
import sys
import tempfile
import zlib
from collections.abc import Callable
from pathlib import Path

import flax
import jax
import jaxlib
from jax.experimental import serialize_executable
from jax.sharding import Mesh

from glm_jax._src.runner.gil_turns import gil_turn

logger = logging.getLogger(__name__)

_FOLDER = "glm-jax-steps"


def load_or_compile(
    description: object, mesh: Mesh, compile: Callable[[], jax.stages.Compiled]
) -> jax.stages.Compiled:
    """`repr(description)` must tell apart all programs that `compile` could return."""
    settings = jax.config.values
    root = settings["jax_compilation_cache_dir"]
    if not (root and settings["jax_enable_compilation_cache"] and os.path.isdir(root)):
        return compile()
    devices = list(mesh.devices.flat)
    path = Path(root, _FOLDER, _key(description, devices))
    try:
        program, inputs, outputs = pickle.loads(zlib.decompress(path.read_bytes()))
        return serialize_executable.deserialize_and_load(
            program, inputs, outputs, devices[0].client, devices
        )
    except FileNotFoundError:
        pass
    except Exception as error:  # Whatever is wrong with an entry, compiling replaces it.
        logger.info("cannot use the compile cache entry %s (%r)", path, error)
    with _unseen_by_jax_cache():
        compiled = compile()
    with gil_turn(priority=0):
        entry = pickle.dumps(serialize_executable.serialize(compiled))
    with contextlib.suppress(OSError):  # A full or read-only disk only costs the next start.
        _write(path, zlib.compress(entry, 1))
    return compiled


def _unseen_by_jax_cache() -> contextlib.AbstractContextManager[object]:
    """Its copy would hold the GIL as long as ours. Only a private name sets this for one thread."""
    settings = sys.modules.get("jax._src.config")
    threshold = getattr(settings, "persistent_cache_min_compile_time_secs", contextlib.nullcontext)
    return threshold(math.inf)


def _key(description: object, devices: list[jax.Device]) -> str:
    parts = (
        description,
        _source_digest(),
        (jax.__version__, jaxlib.__version__, flax.__version__),
        sorted(jax.config.values.items()),
        os.environ.get("XLA_FLAGS"),
        devices[0].client.platform_version,
        [(device.id, device.process_index, device.device_kind) for device in devices],
        (jax.process_index(), jax.process_count()),
    )
    return hashlib.sha256(repr(parts).encode()).hexdigest()


@functools.cache
def _source_digest() -> str:
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


def _write(path: Path, data: bytes) -> None:
    """No reader ever sees half an entry."""
    path.parent.mkdir(mode=0o700, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        Path(folder, path.name).write_bytes(data)
        Path(folder, path.name).replace(path)
