"""The step as pure functions: a ragged batch in, sampled tokens and drafts out."""
