"""Everything private. The public names are those in `glm_jax.__all__`."""
