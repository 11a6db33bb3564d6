"""Measures pdlm's speed beside PyTorch, Optax and gensim. This package is not shipped."""
