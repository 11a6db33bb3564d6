"""What a figure was measured on, and how fast that machine can multiply matrices."""

import functools
import importlib.metadata
import os
import platform
import re
from pathlib import Path
from typing import NamedTuple

from benchmarks.turns import Laps, Side, Turn, stopwatch


class Machine(NamedTuple):
    """The device that JAX picks."""

    name: str
    device: str  # as PyTorch calls it
    dtype: str  # what `dtype=auto` means on it

    @classmethod
    def find(cls) -> "Machine":
        import jax

        from pdlm.system import parallel

        on_cpu = jax.default_backend() == "cpu"
        name = processor() if on_cpu else jax.devices()[0].device_kind
        return cls(name, "cpu" if on_cpu else "cuda", parallel.native_dtype())

    @property
    def peer_dtypes(self) -> list[str]:
        """The types to time PyTorch in. Its bfloat16 LSTM fails on processors that lack it."""
        return sorted({"float32", self.dtype})

    def describe(self) -> str:
        versions = (f"{name} {importlib.metadata.version(name)}" for name in ("jax", "torch"))
        return (
            f"{self.name}; {self.dtype}; Python {platform.python_version()}, {', '.join(versions)}"
        )

    def peak_sides(self) -> dict[str, Side]:
        """Returns a large matrix product in each library, to time among the other sides."""
        size, repeats = (2048, 2) if self.device == "cpu" else (8192, 20)
        return {
            f"peak {side.__name__}": functools.partial(side, self, size, repeats)
            for side in (_jax_matmul, _torch_matmul)
        }


def peak(timed: dict[str, Laps]) -> float:
    """Returns the operations a second in the best turn of any of `peak_sides`."""
    return max(max(laps.rates) for name, laps in timed.items() if name.startswith("peak "))


def processor() -> str:
    """Returns the processor's name, family and model. A virtual machine blurs the name alone."""
    cpuinfo = Path("/proc/cpuinfo")
    text = cpuinfo.read_text(encoding="utf-8") if cpuinfo.exists() else ""
    fields = dict(re.findall(r"^(.+?)\s*: (.*)$", text, re.MULTILINE))
    name = fields.get("model name", platform.processor() or platform.machine())
    if "cpu family" in fields:
        name += f" (family {fields['cpu family']}, model {fields['model']})"
    return f"{name}, {os.cpu_count()} cores"


def _jax_matmul(machine: Machine, size: int, repeats: int) -> Turn:
    import jax

    x = jax.random.normal(jax.random.key(0), (size, size), machine.dtype)
    matmul = jax.jit(jax.numpy.matmul)
    return stopwatch(
        2 * size**3 * repeats,
        lambda: jax.block_until_ready([matmul(x, x) for _ in range(repeats)]),
    )


def _torch_matmul(machine: Machine, size: int, repeats: int) -> Turn:
    import torch

    x = torch.randn(size, size, dtype=getattr(torch, machine.dtype), device=machine.device)
    out = torch.empty_like(x)

    def multiply() -> None:
        for _ in range(repeats):
            torch.matmul(x, x, out=out)
        out[0, 0].item()  # waits for the device

    return stopwatch(2 * size**3 * repeats, multiply)
