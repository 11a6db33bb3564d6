"""Programs for contributors. None is shipped."""
