import textwrap

import pytest


@pytest.fixture(autouse=True)
def _own_registry(own_registry):
    """Every test here registers something."""


@pytest.fixture
def plugin(tmp_path):
    """Writes a plug-in with the usual imports, and returns its flag."""

    def write(code, name="ideas.py"):
        imports = "import flax.linen as nn\nimport jax.numpy as jnp\nimport pdlm\n"
        (tmp_path / name).write_text(imports + textwrap.dedent(code))
        return f"--plugin={tmp_path / name}"

    return write
