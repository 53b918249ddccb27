"""Where ranks run: devices of this process, or one process each, on one host or several.

Importing this package does not import jax, since jax reads its settings only once.
"""

from glm_jax._src.distributed.devices import gpu_count, prepare_jax, versions
from glm_jax._src.distributed.follower import follow
from glm_jax._src.distributed.group import RankGroup, start

__all__ = ["RankGroup", "follow", "gpu_count", "prepare_jax", "start", "versions"]
