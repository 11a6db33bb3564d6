"""Reading a model: perplexity, frequency buckets, scoring and generation."""
