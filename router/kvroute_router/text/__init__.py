"""Text to token ids and back: tokenizer, chat template, and what is parsed out of a reply."""
