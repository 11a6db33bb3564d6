"""The run folder: its format, lock, checkpoints and metrics."""
