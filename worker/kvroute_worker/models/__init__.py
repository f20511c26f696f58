"""A model's card and tokenizer files."""
