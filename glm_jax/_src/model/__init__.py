"""The decoder as one rank sees it: Flax NNX modules that know no mesh."""
