"""Records the hardware and the libraries, and refuses a machine without a GPU."""

import importlib.metadata
import importlib.util
import platform
import re
import shutil
import subprocess
import sys

from tools.accelerator import workspace
from tools.accelerator.stages import Stage

_LIBRARIES = r"jax.*|flax|optax|orbax.*|chex|numpy|scipy|torch|pytest.*|nvidia-(cublas|cudnn).*"


def run(stage: Stage) -> None:
    versions = {
        package.name: package.version
        for package in importlib.metadata.distributions()
        if re.fullmatch(_LIBRARIES, package.name or "")
    }
    stage.note(
        python=f"{platform.python_version()} at {sys.executable}",
        system=platform.platform(),
        versions=dict(sorted(versions.items())),
        cards=_cards(),
    )
    # Imported late, so that the report has the versions even if this fails.
    try:
        import jax

        from benchmarks.machine import Machine, processor

        machine = Machine.find()
    except ModuleNotFoundError as error:
        sys.exit(workspace.lacks(error.name))
    stage.note(
        processor=processor(),
        back_end=jax.default_backend(),
        device=machine.name,
        dtype=machine.dtype,
        summary=f"{machine.name}; {machine.dtype}; JAX {jax.__version__}",
    )
    if stage.reduced:
        return
    if jax.default_backend() != "gpu":
        sys.exit(
            f"JAX sees no GPU from {sys.executable}: its back end is {jax.default_backend()}. "
            "Install pdlm[cuda] there, name another Python with CHECK_PYTHON=..., or rehearse on "
            "the CPU with REDUCED=1."
        )
    if not importlib.util.find_spec("treebank"):
        sys.exit(workspace.lacks("treebank"))


def _cards() -> list[str]:
    if not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=name,memory.total,driver_version", "--format=csv,noheader"]
    return subprocess.run(query, capture_output=True, text=True).stdout.splitlines()
