"""From logits to a token: sampling, and JSON schemas as grammars."""
