"""The one training loop, and the task that it runs for language models."""
