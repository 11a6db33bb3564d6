"""The rows that time whole programs from their launch, compilation and all."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import sides
from benchmarks.machine import Machine
from benchmarks.steps import Row
from benchmarks.turns import Lap, Laps

_GOAL = 110
# `quick` for a run too short to overfit.
_SPRINT = {
    "epochs": 2,
    "window": 16,
    "model.input_dropout": 0,
    "model.output_dropout": 0,
    "model.weight_dropout": 0,
    "model.temporal_penalty": 1.05,
    "model.output_scale": 1.4,
    "loss.samples": 256,
    "loss.distortion": 0.6,
    "optimizer.learning_rate": 0.0095,
    "optimizer.weight_decay": 0.17,
}
# The real command, ended when its first step is done.
_FIRST_STEP = """
import os
from pdlm.system.allocator import keep_freed_memory
keep_freed_memory()
from pdlm.cli.main import main
from pdlm.training.loop import Loop
Loop._validate = lambda loop, place: os._exit(0)
main()
"""


def race(machine: Machine) -> Iterator[Row]:
    """Yields the wall time to a validation perplexity. pdlm runs before PyTorch and after it."""
    _, corpus, _ = sides.build("quick", {})
    with tempfile.TemporaryDirectory() as folder:
        files = [f"{folder}/{split}.npy" for split in ("train", "valid")]
        for file in files:
            np.save(file, corpus.splits[Path(file).stem])

        def ours(name: str) -> tuple[float, str]:
            command = ["pdlm", "train", f"--workdir={folder}/{name}"]
            command += [f"--config.{field}={value}" for field, value in _SPRINT.items()]
            return _time_to_goal(command, JAX_COMPILATION_CACHE_DIR=f"{folder}/compiled-{name}")

        before, _ = ours("before")
        peer, peer_reached = min(
            _time_to_goal(["benchmarks.torch_example", machine.device, dtype, *files])
            for dtype in machine.peer_dtypes
        )
        after, reached = ours("after")
    low, high = sorted([peer / before, peer / after])
    yield (
        f"time to perplexity {_GOAL}",
        f"{2 * peer / (before + after):.1f}× ({low:.1f}-{high:.1f}) sooner: "
        f"{(before + after) / 2:.0f} s to {reached}, against {peer:.0f} s to {peer_reached}",
    )


def start_up(machine: Machine) -> Iterator[Row]:
    """Yields the time of a second launch against that of a first, whose cache is empty."""
    from pdlm.data.named import fetch

    source = fetch("ptb")["train"].parent
    for preset in ("quick", "ptb"):
        first, second = Laps([]), Laps([])
        for _ in range(3 if machine.device == "cpu" else 2):
            with tempfile.TemporaryDirectory() as folder:
                for name, launches in {"first": first, "second": second}.items():
                    flags = [f"--config={preset}", f"--config.data.source={source}"]
                    flags += ["--config.max_steps=1", f"--workdir={folder}/{name}"]
                    start = time.perf_counter()
                    output(["-c", _FIRST_STEP, "train", *flags], caching_in(folder))
                    launches.laps.append(Lap(1, time.perf_counter() - start))
        yield (
            f"`{preset}`, second launch",
            f"{second.against(first)} sooner: {1 / second.rate:.1f} s against {1 / first.rate:.1f}",
        )


def precision(machine: Machine) -> Iterator[Row]:
    """Yields what bfloat16 costs the `quick` preset. Hardware without it emulates the rounding."""
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as pool:
        single, half = pool.map(partial(_quick, folder), ("float32", "bfloat16"))
    emulated = "" if machine.dtype == "bfloat16" else ", emulated"
    yield (
        f"`quick` in bfloat16{emulated}",
        f"{half / single - 1:+.2%}: validation perplexity {half:.2f} against {single:.2f}",
    )


def _quick(folder: str, dtype: str) -> float:
    """Trains `quick`, and returns its calibrated validation perplexity."""
    flags = ["--json", f"--config.dtype={dtype}", f"--workdir={folder}/{dtype}"]
    return json.loads(output(["-m", "pdlm", "train", *flags]))["valid"]["calibrated_perplexity"]


def caching_in(folder: str) -> dict[str, str]:
    """Returns an environment in which encoded text and compiled programs go to `folder` alone."""
    # Without bytecode, every launch would compile every library's source.
    unset = ("JAX_COMPILATION_CACHE_DIR", "PYTHONDONTWRITEBYTECODE")
    return {k: v for k, v in os.environ.items() if k not in unset} | {"PDLM_CACHE_DIR": folder}


def output(arguments: list[str], environment: dict[str, str] | None = None) -> str:
    """Runs Python with these arguments, and returns what it prints."""
    done = subprocess.run(
        [sys.executable, *arguments], env=environment, capture_output=True, encoding="utf-8"
    )
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout


def _time_to_goal(module: list[str], **variables: str) -> tuple[float, str]:
    """Runs a module until it prints a perplexity within the goal. Returns when, and which."""
    start, line = time.perf_counter(), ""
    with subprocess.Popen(
        [sys.executable, "-m", *module],
        env=os.environ | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
    ) as process:
        for line in process.stdout or ():
            found = re.search(r"epoch (\d+).* perplexity ([\d.]+)$", line)
            if found and float(found[2]) <= _GOAL:
                process.kill()
                return time.perf_counter() - start, f"{found[2]} at epoch {found[1]}"
    sys.exit(f"{module[0]} ended before it reached perplexity {_GOAL}: {line}")
