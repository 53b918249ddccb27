"""Which implementation of an op runs."""

import enum


class Backend(enum.Enum):
    """Chosen once at start and logged. An op never falls back from one to the other."""

    REFERENCE = "reference"
    CUDA = "cuda"
