"""Compiles one token's pass through a model into a program for the CPU kernels.

`graph` is what comes in, `lowering` turns it into steps, and `executable` runs those on a batch.
"""
