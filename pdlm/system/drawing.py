"""How all figures look. No pyplot, so a caller's back end and settings stay as they are."""

import contextlib
import io
import warnings
from collections.abc import Iterator
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.figure import Figure

_RC: Any = {
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#e6e6e6",
    "legend.frameon": False,
    "lines.linewidth": 1.4,
    "lines.markersize": 4,
    "pdf.fonttype": 42,  # Publishers refuse Type 3.
    "text.parse_math": False,
}


@contextlib.contextmanager
def styled() -> Iterator[None]:
    with (
        matplotlib.style.context(["default", _RC]),
        warnings.catch_warnings(),
        np.errstate(all="ignore"),
    ):
        warnings.simplefilter("ignore", UserWarning)  # A diverging run leaves some panels empty.
        yield


def render(figure: Figure, suffix: str) -> bytes:
    """The figure as a png, pdf or svg file, with no date in it."""
    metadata: Any = {"png": {}, "pdf": {"CreationDate": None}, "svg": {"Date": None}}[suffix]
    figure.savefig(buffer := io.BytesIO(), format=suffix, dpi=130, metadata=metadata)
    figure.set_layout_engine("none")  # It is laid out by now, which is half of the time.
    return buffer.getvalue()
