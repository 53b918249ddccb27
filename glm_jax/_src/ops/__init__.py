"""Operations: each has one signature, a `jax.numpy` reference and a kernel tested against it."""
