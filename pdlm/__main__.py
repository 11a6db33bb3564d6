"""`python -m pdlm` is the `pdlm` command."""

from pdlm.cli.main import main

main()
