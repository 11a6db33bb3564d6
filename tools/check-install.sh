#!/bin/sh
# Installs the committed project outside the checkout: first without its dependencies, and then
# from a wheel and from a git URL. It trains with the last two. Usage: tools/check-install.sh PYTHON
set -eu
checkout=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
"$1" -m venv "$scratch/venv"
cd "$scratch"
export PDLM_CACHE_DIR="$scratch/cache"
seq 3000 | awk '{ print "the", $1 % 7, "and", $1 % 11, "of", $1 % 41 }' > text.txt

git clone --quiet "$checkout" source
venv/bin/pip wheel --quiet --no-deps ./source

echo "Installing beside JAX, chex and Optax alone"
venv/bin/pip install --quiet --no-compile jax chex optax
venv/bin/pip install --quiet --no-deps ./pdlm-*.whl
venv/bin/python source/tools/light_install.py source/README.md
venv/bin/pip uninstall --quiet --yes pdlm

for package in ./pdlm-*.whl "git+file://$checkout"; do
  echo "Installing $package"
  venv/bin/pip install --quiet --no-compile "$package"
  venv/bin/pdlm train --config=tiny --config.data.source=text.txt --workdir=run | sed -n 1,4p
  test -s run/results.json
  venv/bin/pip uninstall --quiet --yes pdlm
  rm -r run
done
