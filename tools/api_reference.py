"""`make docs`: an HTML reference of the public names, from their docstrings.

python -m tools.api_reference FOLDER
"""

import argparse
import importlib
from collections.abc import Iterator
from pathlib import Path

from pdoc import doc, render

import pdlm
from pdlm.config import settings

# Each module's page shows the names in its `__all__`.
MODULES = [
    "pdlm",
    "pdlm.config",
    "pdlm.encoders",
    "pdlm.losses",
    "pdlm.noise",
    "pdlm.optim",
    "pdlm.testing",
    "pdlm.vectors",
]


def documented(name: str) -> doc.Module:
    """Returns pdoc's view of a module, with its lazy names loaded."""
    module = importlib.import_module(name)
    # pdoc reads `__dict__`, so it would miss what the module's `__getattr__` gives.
    vars(module).update({public: getattr(module, public) for public in module.__all__})
    return doc.Module(module)


def describe_fields(config: doc.Module) -> None:
    """Gives each config field its line of `--helpfull`, since a field has no docstring."""
    for setting in settings(pdlm.Config()):
        field = config.get(f"{type(setting.section).__name__}.{setting.field.name}")
        assert field, setting.name
        choices = f" ({', '.join(setting.choices)})" if setting.choices else ""
        help_line = setting.facts.doc.replace("<", "&lt;")
        field.docstring = f"`{setting.name}`: {help_line}{choices}."


def hide_internals(package: doc.Module) -> None:
    """Leaves out the members of `Kind`, of which only the name is public."""
    kind = package.members["Kind"]
    assert isinstance(kind, doc.Class)
    for member in kind.members.values():
        member.docstring = "@private"


def files() -> Iterator[tuple[str, str]]:
    """Yields the path and the text of each file of the reference."""
    render.configure(docformat="google", footer_text=f"pdlm {pdlm.__version__}")
    modules = {name: documented(name) for name in MODULES}
    describe_fields(modules["pdlm.config"])
    describe_fields_there = modules["pdlm"].members
    describe_fields_there["Config"].docstring += "\n\nIts fields are in `pdlm.config.Config`."
    hide_internals(modules["pdlm"])
    for name, module in modules.items():
        yield f"{name.replace('.', '/')}.html", render.html_module(module, modules)
    yield "index.html", render.html_index(modules)
    yield "search.js", render.search_index(modules)


def main() -> None:
    parser = argparse.ArgumentParser("python -m tools.api_reference", description=__doc__)
    parser.add_argument("folder", type=Path, help="where to write it")
    folder = parser.parse_args().folder
    for name, text in files():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    print(f"Open {folder / 'index.html'}")


if __name__ == "__main__":
    main()
