"""Imports point one way, and every package is shipped."""

import ast
import tomllib

from tests.support import ROOT

LAYERS = {
    "__main__": 10,
    "cli": 9,
    "study": 8,
    "kinds": 7,
    "encoders": 6,
    "vectors": 6,
    "training": 5,
    "evaluation": 4,
    "runs": 3,
    "data": 2,
    "models": 2,
    "objective": 2,
    "losses": 0,
}


def imported(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def test_no_module_imports_a_higher_layer_or_a_peer_library():
    for path in set((ROOT / "pdlm").rglob("*.py")) - {ROOT / "pdlm" / "__init__.py"}:
        own = LAYERS.get(path.relative_to(ROOT / "pdlm").parts[0].removesuffix(".py"), 1)
        for package, *inside in imported(path):
            assert package not in ("torch", "tensorflow", "gensim", "transformers", "pickle"), path
            if package == "pdlm" and inside:
                assert LAYERS.get(inside[0], 1) <= own, f"{path} imports pdlm.{inside[0]}"


def test_every_package_is_in_the_wheel():
    shipped = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = {
        ".".join(path.parent.relative_to(ROOT).parts) for path in ROOT.glob("pdlm/**/__init__.py")
    }
    assert set(shipped) == found | {"pdlm._presets"}
