"""`python -m glm_jax` is the `glm-jax` command."""

from glm_jax._src.cli.main import main

if __name__ == "__main__":
    main()
