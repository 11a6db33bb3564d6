"""A scratch copy of the project that runs without being installed, and so without a network."""

import importlib.metadata
import os
import shutil
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
_FOLDERS = ("pdlm", "configs", "tests", "benchmarks", "examples", "tools")
_FILES = ("conftest.py", "pyproject.toml")
_NEEDED_RECENT = ("filelock",)  # Other packages of the machine are never shadowed.


def copy_project(scratch: Path) -> None:
    """Copies the working tree as it is now, with the presets where an installation puts them."""
    for name in _FOLDERS:
        shutil.copytree(ROOT / name, scratch / name)
    for name in _FILES:
        shutil.copy(ROOT / name, scratch)
    shutil.copytree(ROOT / "configs", scratch / "pdlm" / "_presets")


def unpack_missing(wheels: Path, scratch: Path) -> list[str]:
    """Unpacks the wheels of packages that this Python lacks, or may have in too old a release."""
    unpacked = []
    for wheel in sorted(wheels.glob("*.whl")):
        package, version, *_ = wheel.name.split("-")
        installed = [found.version for found in importlib.metadata.distributions(name=package)]
        if not installed or (package in _NEEDED_RECENT and installed[0] != version):
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(scratch / "packages")
            unpacked.append(wheel.name)
    return unpacked


def lacks(package: str | None) -> str:
    """Returns the message for a package that neither this Python nor the wheels have."""
    return (
        f"{sys.executable} lacks {package}. Install it, or run `make accelerator-wheels` where "
        "there is a network, and bring .wheels along."
    )


def import_paths(scratch: Path) -> list[str]:
    """Returns the folders that hold the copy and the unpacked wheels."""
    return [str(scratch), str(scratch / "packages")]


def first_gpu() -> str:
    """Returns the value of `CUDA_VISIBLE_DEVICES` that leaves one GPU."""
    return os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]


def environment(scratch: Path, on_cpu: bool) -> dict[str, str]:
    """Returns the stages' environment: the copy, its packages, empty caches and one device."""
    paths = [*import_paths(scratch), os.environ.get("PYTHONPATH")]
    variables = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "PYTHONUNBUFFERED": "1",  # or a stage that is cut would lose its last words
        "PDLM_CACHE_DIR": str(scratch / "cache"),
        "CUDA_VISIBLE_DEVICES": first_gpu(),
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # Several processes share the card.
    }
    if on_cpu:
        variables["JAX_PLATFORMS"] = "cpu"
    return variables
