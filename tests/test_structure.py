"""The shape of the package: its imports, its names, and the signatures that users see."""

import ast
import inspect
import re
from collections import Counter
from graphlib import TopologicalSorter
from pathlib import Path

import grimp
import pytest

import xchm

PACKAGE = Path(xchm.__file__).parent
PUBLIC = {name: getattr(xchm, name) for name in xchm.__all__}
PUBLIC = {name: item for name, item in PUBLIC.items() if inspect.isfunction(item)}
PUBLIC |= {name: getattr(xchm.sample, name) for name in ("forest", "meadow", "write_items")}
PUBLIC["set_options"] = xchm.set_options


def test_there_is_no_import_cycle():
    """Imports inside functions count too."""
    graph = grimp.build_graph("xchm", cache_dir=None)
    modules = graph.modules - {"xchm"}  # It imports the accessor, which finds the verbs in it.
    imports = {name: graph.find_modules_directly_imported_by(name) & modules for name in modules}
    assert len(list(TopologicalSorter(imports).static_order())) == len(modules) > 100


def test_no_two_classes_or_modules_share_a_name():
    paths = list(PACKAGE.rglob("*.py"))
    nodes = (node for path in paths for node in ast.walk(ast.parse(path.read_text("utf-8"))))
    names = [node.name for node in nodes if isinstance(node, ast.ClassDef)]
    names += [path.name for path in paths if path.name != "__init__.py"]
    assert [name for name, count in Counter(names).items() if count > 1] == []


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_function_shows_and_documents_each_option(name):
    parameters, text = inspect.signature(PUBLIC[name]).parameters, inspect.getdoc(PUBLIC[name])
    assert not [p for p in parameters.values() if p.kind in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
    section = re.search(r"Parameters\n-+\n(.*?)\n\n\w+\n-+\n", text, re.DOTALL)[1]
    typed = re.findall(r"^(\w+(?:, \w+)*) : \S", section, re.MULTILINE)
    assert sorted(", ".join(typed).split(", ")) == sorted(parameters)
    assert text.partition("\n")[0].endswith(".")
    assert ">>>" in text.partition("Examples\n")[2]
