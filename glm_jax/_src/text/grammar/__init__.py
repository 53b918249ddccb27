"""Constrained decoding: from a schema, regex or tool list to masks over the vocabulary."""
