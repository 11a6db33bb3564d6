"""From a source of text to batches of word ids."""
