#!/bin/sh
# Prints a working Python of the first version given that this machine has.
for version in "$@"; do
  for python in "python$version" "${PYENV_ROOT:-$HOME/.pyenv}/versions/$version".*/bin/python; do
    # Running it weeds out inactive pyenv shims, and Pythons that cannot make a venv.
    "$python" -c 'import ensurepip, sys, venv; print(sys.executable)' 2>/dev/null && exit 0
  done
done
echo "Found no Python $(echo "$*" | sed 's/ / or /g') with its venv module. Install one, or run make PYTHON=/path/to/python." >&2
exit 1
