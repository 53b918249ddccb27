"""The public model: whole sequences, no cache, plain JAX that can be differentiated."""
