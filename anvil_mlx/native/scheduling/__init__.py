"""Continuous batching: which sequences run in each step, and in whose memory."""
