"""`glm-jax profile`."""
