"""The program of a rank that another rank on its host has started."""

from glm_jax._src.distributed.follower import run_child

run_child()
