"""Speculative decoding. `speculator` runs a round, and `choice` picks the drafters."""
