"""`glm-jax doctor`."""
