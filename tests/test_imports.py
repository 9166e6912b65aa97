import ast
import graphlib

from tests.helpers import ROOT


def test_there_is_no_import_cycle_even_for_types():
    """A function that imports on demand counts too."""
    files = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in ROOT.glob("megatron_ext/**/*.py")}
    files = {name.removesuffix(".__init__"): path for name, path in files.items()}
    imports = {name: set() for name in files}
    for name, path in files.items():
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module in files:
                named = (f"{node.module}.{each.name}" for each in node.names)
                imports[name] |= {each if each in files else node.module for each in named} - {name}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(files) > 100
