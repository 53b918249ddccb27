"""The device side of the engine: weights, caches and compiled steps."""
