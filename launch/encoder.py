"""`pdlm encoder` as a script, for launchers that want a file to run."""

import sys

from pdlm.cli.main import main

if __name__ == "__main__":
    main(["encoder", *sys.argv[1:]])
