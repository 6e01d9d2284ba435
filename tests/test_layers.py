"""The shape of the source: what may import what, and how problems are worded."""

import ast
import re
import subprocess
import sys
import tomllib
from functools import cache
from graphlib import TopologicalSorter
from pathlib import Path

from mqtui.preset.methods import METHODS, TRANSFORMS

ROOT = Path(__file__).parents[1]
SETUPTOOLS = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
# From the bottom up. Any other module directly in `mqtui` lies below them all.
LAYERS = [
    "formats",
    "preset",
    "checkpoint",
    "data",
    "containers",
    "runtimes",
    "plan",
    "verification",
    "fit",
    "comparison",
]
LAYERS += ["engine", "jobs", "tui", "cli", "api", "__main__"]
CONFINED = {"torch": "engine", "transformers": "engine", "mqtui_kernels": "engine", "textual": "tui"}
PROBE = "mqtui.runtimes.probe"  # runs in the user's own interpreter, where mqtui is not installed


@cache
def modules():
    """The syntax tree of every module, by its dotted name. A package is `NAME.__init__`."""
    return {
        ".".join((package, *path.relative_to(ROOT / folder).with_suffix("").parts)): ast.parse(
            path.read_text()
        )
        for package, folder in SETUPTOOLS["package-dir"].items()
        for path in (ROOT / folder).rglob("*.py")
    }


@cache
def imports(module):
    """All that it imports, in functions and for type checking too."""
    found = set()
    for node in ast.walk(modules()[module]):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            start = module.split(".")[: -node.level] if node.level else []
            origin = ".".join([*start, *filter(None, [node.module])])
            named = (f"{origin}.{alias.name}" for alias in node.names)
            found |= {name if {name, f"{name}.__init__"} & modules().keys() else origin for name in named}
    return found


def layer(module):
    name = [*module.split("."), "__init__"][1]
    return {"__init__": "api"}.get(name, name)


def height(module):
    return LAYERS.index(layer(module)) if layer(module) in LAYERS else -1


def own_modules():
    return [name for name in modules() if name.startswith("mqtui.") and not name.startswith(PROBE)]


def test_every_folder_is_a_layer():
    assert {path.parent.name for path in (ROOT / "mqtui").glob("*/__init__.py")} <= set(LAYERS)


def test_a_layer_imports_only_from_those_below():
    upwards = [
        (module, imported)
        for module in own_modules()
        for imported in imports(module)
        if imported.split(".")[0] == "mqtui" and height(imported) > height(module)
    ]
    assert not upwards


def test_heavy_libraries_stay_in_their_layer():
    strays = [
        (module, imported)
        for module in own_modules()
        for imported in imports(module)
        if CONFINED.get(imported.split(".")[0], layer(module)) != layer(module)
    ]
    assert not strays


def test_no_modules_import_each_other_in_a_circle():
    graph = {module.removesuffix(".__init__"): imports(module) for module in modules()}
    TopologicalSorter(graph).prepare()  # its error lists the circle


def test_only_what_reads_or_writes_a_layout_spells_its_tensors():
    owners = ("mqtui.formats", "mqtui.checkpoint", "mqtui.containers", "mqtui.engine.io.source_formats")
    spelling = [
        f"{module}:{node.lineno}"
        for module in own_modules()
        if not module.startswith(owners)
        for node in ast.walk(modules()[module])
        if isinstance(node, ast.Constant)
        if re.fullmatch(r"\.?weight_(packed|scale|shape|zero_point|global_scale|g_idx)", str(node.value))
    ]
    assert not spelling


def test_the_engine_asks_a_method_what_it_needs_and_never_its_name():
    naming = [
        f"{module}:{node.lineno}"
        for module in own_modules()
        if layer(module) == "engine" and module != "mqtui.engine.io.source_formats"  # tools have such names
        for node in ast.walk(modules()[module])
        if isinstance(node, ast.Constant) and node.value in [*METHODS, *TRANSFORMS]
    ]
    assert not naming


def test_kernels_know_nothing_of_presets():
    kernels = [module for module in modules() if module.startswith("mqtui_kernels.")]
    libraries = {imported.split(".")[0] for module in kernels for imported in imports(module)}
    assert "torch" in libraries and not libraries & {"mqtui", "pydantic", "textual"}


def test_the_probe_and_the_rest_import_nothing_of_each_other():
    crossings = [
        (module, imported)
        for module in modules()
        for imported in imports(module)
        if imported.startswith("mqtui") and imported.startswith(PROBE) != module.startswith(PROBE)
    ]
    assert not crossings


def test_browsing_and_planning_load_neither_torch_nor_textual(llama):
    script = f"""
import sys
from mqtui.cli.main import main
codes = [main(words) for words in (["inspect", {str(llama)!r}], ["verify", {str(llama)!r}])]
codes.append(main(["plan", "w4a16", "--model", {str(llama)!r}]))
codes.append(main(["run", "w4a16", "--model", {str(llama)!r}, "--output", {str(llama)!r}]))
sys.exit(repr([codes, sorted({{"torch", "textual", "transformers"}} & sys.modules.keys())]))
"""
    said = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert said.splitlines()[-1] == "[[0, 0, 0, 2], []]"


def failure_classes():
    """`Problem`, `MqtuiError` and what derives from it, unless its own constructor supplies a code."""
    classes = [
        node
        for module in own_modules()
        for node in ast.walk(modules()[module])
        if isinstance(node, ast.ClassDef)
    ]
    names, derived = set(), {"Problem", "MqtuiError"}
    while derived - names:
        names |= derived
        derived = {node.name for node in classes if names & set(map(ast.unparse, node.bases))}
    supplying = {
        node.name for node in classes if re.search(r"super\(\)\.__init__\(.*\bcode=", ast.unparse(node))
    }
    return names - supplying


def test_every_problem_has_a_code():
    classes, uncoded = failure_classes(), []
    for module in own_modules():
        for node in ast.walk(modules()[module]):
            if isinstance(node, ast.Call) and ast.unparse(node.func) in classes:
                code = next((keyword.value for keyword in node.keywords if keyword.arg == "code"), None)
                is_spelt_out = isinstance(code, ast.Constant)
                if code is None or (is_spelt_out and not re.fullmatch(r"[a-z0-9]+(-[a-z0-9]+)*", code.value)):
                    uncoded.append(f"{module}:{node.lineno}")
    assert "InputError" in classes and not uncoded


def test_only_the_command_line_cites_its_flags():
    """Elsewhere a problem names `options`. A whole command in backticks, or one word of one, is no citing."""
    citing = [
        f"{module}:{node.lineno}"
        for module in own_modules()
        if layer(module) != "cli"
        for node in ast.walk(modules()[module])
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
        if re.search(r"[\s(]--[a-z]|^--[a-z][\w-]*[\s:]", re.sub(r"`\w[^`]*`", "", node.value))
    ]
    assert not citing
