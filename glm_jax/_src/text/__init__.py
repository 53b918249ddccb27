"""Text in and out: tokenizer, chat template, detokenizing and the reply parser."""
