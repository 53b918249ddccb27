"""Multi-head latent attention over the cache rows that an indexer selects."""
