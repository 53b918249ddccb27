"""`glm-jax doctor`, `profile` and `bench`."""
