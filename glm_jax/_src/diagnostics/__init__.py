"""`glm-jax profile` and `glm-jax doctor`."""
