"""What import-linter leaves unchecked: private imports, cycles between modules, and crowded folders."""

import ast
from collections import Counter
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

CHECKOUT = Path(__file__).parents[1]
SOURCES = {
    ".".join(("dspark", *path.relative_to(CHECKOUT).with_suffix("").parts)).removesuffix(".__init__"): path
    for marker in CHECKOUT.glob("*/py.typed")
    for path in marker.parent.rglob("*.py")
}


def package_of(module):
    return module if SOURCES[module].stem == "__init__" else module.rpartition(".")[0]


def imports_of(module):
    """Each imported name in full, lazy imports included."""
    for node in ast.walk(ast.parse(SOURCES[module].read_text())):
        if isinstance(node, ast.ImportFrom):
            home = resolve_name("." * node.level + (node.module or ""), package_of(module))
            if home.startswith("dspark."):
                yield from (f"{home}.{alias.name}" for alias in node.names)


def module_of(name):
    return name if name in SOURCES else name.rpartition(".")[0]


def test_no_package_imports_what_is_private_to_another():
    assert len(SOURCES) > 100
    trespasses = [
        (module, name)
        for module in SOURCES
        for name in imports_of(module)
        if "._" in name and not name.rpartition("._")[0].startswith(package_of(module))
    ]
    assert trespasses == []


def test_modules_import_each_other_in_no_cycle():
    # An extension module has no source here, and its package's `__init__` may import it.
    graph = {
        module: {module_of(name) for name in imports_of(module) if "._" not in name or name in SOURCES}
        for module in SOURCES
    }
    assert set(TopologicalSorter(graph).static_order()) >= set(SOURCES)


def test_no_folder_has_more_than_twenty_modules():
    sizes = Counter(path.parent for path in SOURCES.values())
    assert {folder: size for folder, size in sizes.items() if size > 20} == {}
