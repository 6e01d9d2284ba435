import ast
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LAYERS = ["preset", "checkpoint", "plan", "engine", "jobs", "tui", "cli"]
CONFINED = {"torch": "engine", "transformers": "engine", "mqtui_kernels": "engine", "textual": "tui"}


def imports(folder):
    for path in folder.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from ((path, alias.name.split(".")) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield path, node.module.split(".")


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_only_from_those_below(layer):
    above = LAYERS[LAYERS.index(layer) + 1 :]
    for path, (package, *rest) in imports(ROOT / "mqtui" / layer):
        assert not (package == "mqtui" and rest and rest[0] in above), path
        assert CONFINED.get(package, layer) == layer, path


def test_kernels_know_nothing_of_presets():
    assert not {name[0] for _, name in imports(ROOT / "kernels")} & {"mqtui", "pydantic", "textual"}


def test_browsing_and_planning_load_neither_torch_nor_textual(llama):
    script = f"""
import sys
from mqtui.cli.main import main
codes = [main(words) for words in (["inspect", {str(llama)!r}], ["verify", {str(llama)!r}])]
codes.append(main(["plan", "w4a16", "--model", {str(llama)!r}]))
sys.exit(repr([codes, sorted({{"torch", "textual", "transformers"}} & sys.modules.keys())]))
"""
    assert (
        subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
        == "[[0, 0, 0], []]\n"
    )
