"""Imports point down only, and the peers stay out of the package."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

PACKAGE = Path(__file__).resolve().parents[1] / "jaxboost"
BOTTOM_UP = "memory scheduling simd < collectives < cluster compiling threads < native < data rowwise < learner"
BOTTOM_UP += " < objectives < losses < model < training < sklearn plot export"
LEVEL = {layer: level for level, layers in enumerate(BOTTOM_UP.split("<")) for layer in layers.split()}
MODULES = sorted(path.relative_to(PACKAGE) for path in PACKAGE.rglob("*.py") if path != PACKAGE / "__init__.py")
PEERS = {"xgboost", "lightgbm", "catboost", "ngboost", "hessboost", "bonsai", "shap"}


def imports(module):
    """Yield the parts of each imported name, and whether the import runs when the module is loaded."""
    tree = ast.parse((PACKAGE / module).read_text("utf-8"))
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((alias.name.split("."), node in tree.body) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{module}:{node.lineno} has a relative import"
            yield from (([*node.module.split("."), alias.name], node in tree.body) for alias in node.names)


@pytest.mark.parametrize("module", MODULES, ids=str)
def test_imports_point_down(module):
    layer = module.parts[0].removesuffix(".py")
    for name, eager in imports(module):
        assert name[0] not in PEERS
        if name[0] != "jaxboost":
            continue
        assert name[1:] and name[1] in LEVEL, f"import from the defining module, not {'.'.join(name)}"
        model_method = (layer, name[1], eager) == ("model", "export", False)
        assert name[1] == layer or LEVEL[name[1]] < LEVEL[layer] or model_method, f"{layer} imports {'.'.join(name)}"


def test_import_loads_no_optional_or_slow_library():
    code = "import sys, jaxboost, jaxboost.losses; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"matplotlib", "onnx", "optax", "pandas", "polars", "scipy.stats", "sklearn", "tqdm"} & set(loaded)
