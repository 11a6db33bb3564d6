"""Words on the plane of their first two principal components."""

import contextlib
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pdlm.errors import UserError, os_errors
from pdlm.system import files, say
from pdlm.vectors._vectors import PathLike, Vectors, as_vectors, unit_rows

_SUFFIXES = (".png", ".pdf", ".svg")
_BLUE, _ORANGE = "#0072B2", "#D55E00"
_LONGEST_LABEL = 30


def plot(vectors: Vectors | PathLike, words: Sequence[str], path: PathLike) -> None:
    """Draws words where their vectors' first two principal components put them.

    Args:
        vectors: `Vectors`, or a path that `load` takes. Each counts at unit length.
        words: Two or more; in one string, with commas or spaces between.
        path: A .png, .pdf or .svg file.
    """
    words = re.findall(r"[^ ,\t\n]+", words) if isinstance(words, str) else words
    words = list(dict.fromkeys(words))
    if len(words) < 2:
        raise UserError(f"A plot needs two or more words, not {words}. Add some.")
    with _figure(path, 1) as (axes,):
        vectors = as_vectors(vectors)
        points = _plane(axes, unit_rows(np.stack([vectors[word] for word in words])))
        axes.plot(*points.T, "o", color=_BLUE)
        _label(axes, points, words, [_BLUE] * len(words))


def before_and_after(
    path: PathLike,
    words: tuple[list[str], list[str]],
    before: np.ndarray,
    after: np.ndarray,
    target: np.ndarray,
) -> None:
    """Two panels, with a line from each source word to its translation."""
    with _figure(path, 2) as panels:
        for axes, title, source in zip(panels, ("before", "after"), (before, after), strict=True):
            points = _plane(axes, np.r_[source, target])
            ours, theirs = np.split(points, 2)
            axes.plot(*np.stack([ours, theirs]).transpose(2, 0, 1), color="#cccccc", linewidth=0.8)
            axes.plot(*ours.T, "o", color=_BLUE, label="source")
            axes.plot(*theirs.T, "s", color=_ORANGE, label="target")
            axes.set_title(f"{title}: mean cosine {np.sum(source * target, 1).mean():.2f}")
        panels[0].figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right upper")
        for axes in panels:
            points = np.concatenate([line.get_xydata() for line in axes.lines[-2:]])
            _label(axes, points, words[0] + words[1], np.repeat([_BLUE, _ORANGE], len(target)))


@contextlib.contextmanager
def _figure(path: PathLike, panels: int) -> Iterator[Any]:
    """Axes side by side, saved after the block."""
    from pdlm.system import drawing  # Matplotlib takes a second, which training should not pay.

    path = Path(path).expanduser()
    if path.suffix.lower() not in _SUFFIXES:
        raise UserError(f"Cannot draw to {path}. End its name in one of {', '.join(_SUFFIXES)}.")
    with drawing.styled():
        figure = drawing.Figure((1 + 5.5 * panels, 5), layout="constrained")
        yield figure.subplots(1, panels, squeeze=False)[0]
        with os_errors(f"write {path}", "Free some space, or choose another file."):
            files.write_bytes(path, drawing.render(figure, path.suffix.lower()[1:]))


def _plane(axes: Any, matrix: np.ndarray) -> np.ndarray:
    """The rows' coordinates. The axes say how much of the variance each shows."""
    left, values, _ = np.linalg.svd(np.pad(matrix - matrix.mean(0), [(0, 0), (0, 1)]), False)
    shares = values**2 / max(np.sum(values**2), 1e-30)
    axes.set_xlabel(f"first component, {shares[0]:.0%} of the variance")
    axes.set_ylabel(f"second component, {shares[1]:.0%}")
    axes.margins(0.12)
    return left[:, :2] * values[:2]


def _label(axes: Any, points: np.ndarray, words: Sequence[str], colours: Any) -> None:
    """Puts each word at the first of several places around its point that is still free."""
    from matplotlib import font_manager, transforms

    font = font_manager.get_font(font_manager.findfont(font_manager.FontProperties()))
    if boxed := [word for word in words if not all(font.get_char_index(ord(c)) for c in word)]:
        say(f"Note: the font lacks letters of {boxed[0]!r}, so they may be drawn as boxes.")
    axes.figure.draw_without_rendering()
    taken = [transforms.Bbox([dot - 2, dot + 2]) for dot in axes.transData.transform(points)]
    for point, word, colour in zip(points, words, colours, strict=True):
        text = word if word.isprintable() else ascii(word)[1:-1]
        label = axes.annotate(text[:_LONGEST_LABEL], point, (0, 0), textcoords="offset points")
        for rise, side in [*itertools.product((3, -10, 12, -19), (1, -1)), (3, 1)]:
            label.set(position=(3 * side, rise), ha="left" if side > 0 else "right", color=colour)
            if not (box := label.get_window_extent()).count_overlaps(taken):
                break
        label.set_in_layout(False)
        taken.append(box)
