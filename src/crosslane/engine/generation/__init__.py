"""Generating text: from a prompt to token ids, from logits to a token, and back to text."""
