"""Finds, reads and writes checkpoints in the formats that GLM-5.x is published in."""
