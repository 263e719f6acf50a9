"""Imports go in one direction, also those inside functions and those that `lazy.load` makes."""

import ast
from fnmatch import filter as matching
from functools import cache
from graphlib import TopologicalSorter
from pathlib import Path

ROOT = Path(__file__).parent.parent / "src"
# A package imports only from the rows above its own.
LAYERS = [
    ["_core"],
    ["kv", "lossless", "select", "tiling"],
    ["files", "transfer"],
    ["lmcache", "quant"],
    ["matmul"],
    ["nn"],
    ["hf"],
    ["cli"],
    ["__main__"],
]
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in ROOT.glob("bitpress/**/*.py")
}
del MODULES["bitpress"]  # it names every package, and imports none until it is asked to


def named(node):
    """The modules that a statement or a call names, as globs."""
    match node:
        case ast.Import(names):
            return [alias.name for alias in names]
        case ast.ImportFrom(module, names, level):
            assert not level, "imports are absolute"
            return [full if (full := f"{module}.{alias.name}") in MODULES else module for alias in names]
        case ast.Call(ast.Name("load" | "import_module"), [ast.Constant(str(name))]):
            return [name]
        case ast.Call(ast.Name("load" | "import_module"), [ast.JoinedStr(parts)]):
            return ["".join(part.value if isinstance(part, ast.Constant) else "*" for part in parts)]
    return []


@cache
def imports_of(path):
    globs = {name for node in ast.walk(ast.parse(path.read_text("utf-8"))) for name in named(node)}
    found = {glob: matching(MODULES, glob) for glob in globs if glob.startswith("bitpress.")}
    assert all(found.values()), f"{path} names a module that does not exist: {found}"
    return {module for modules in found.values() for module in modules}


def test_packages_import_only_from_lower_layers():
    height = {package: k for k, layer in enumerate(LAYERS) for package in layer}
    assert {module.split(".")[1] for module in MODULES} == set(height)
    edges = [(module, other) for module, path in MODULES.items() for other in imports_of(path)]
    packages = {edge: [module.split(".")[1] for module in edge] for edge in edges}
    assert [edge for edge, (a, b) in packages.items() if a != b and height[a] <= height[b]] == []


def test_modules_form_no_cycle():
    TopologicalSorter({module: imports_of(path) for module, path in MODULES.items()}).prepare()
