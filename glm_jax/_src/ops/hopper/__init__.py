"""Prefill kernels that use `wgmma`, which only Hopper has."""
