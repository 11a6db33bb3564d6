"""The `pdlm` command: flags in, text out."""
