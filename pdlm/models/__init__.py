"""Flax modules. They return hidden states, and hold neither tables nor loss code."""
