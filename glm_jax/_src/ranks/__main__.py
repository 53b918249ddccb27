"""The program of a rank that another rank on its host has started."""

from glm_jax._src.ranks.follower import run_child

run_child()
