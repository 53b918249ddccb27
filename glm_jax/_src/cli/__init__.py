"""The `glm-jax` command. It imports jax only once the arguments and the input are checked."""
