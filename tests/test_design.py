"""The rules of docs/how-it-works.md that can be read off the source."""

import ast
import graphlib
from collections import Counter
from pathlib import Path

import paddle_trainer

PACKAGE = Path(paddle_trainer.__file__).parent
TREES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): ast.parse(
        path.read_text(encoding="utf-8")
    )
    for path in PACKAGE.rglob("*.py")
}
PYTHONS_OWN = {
    "_getframe",
    "_current_frames",
    "_exit",
    "_make",
    "_replace",
    "_asdict",
    "_fields",
    "_active",
    "_children",
}


def nodes(tree, kind):
    return [node for node in ast.walk(tree) if isinstance(node, kind)]


def outside_compat():
    return {module: tree for module, tree in TREES.items() if not module.startswith("paddle_trainer.compat")}


def imports_of(tree):
    """Wherever they stand: at the top, in a function, or only for the type checker."""
    for node in nodes(tree, ast.ImportFrom):
        for name in node.names:
            submodule = f"{node.module}.{name.name}"
            yield submodule if submodule in TREES else node.module


def test_imports_form_no_circle():
    graph = {module: set(imports_of(tree)) & TREES.keys() for module, tree in TREES.items()}
    del graph["paddle_trainer"]  # it only lists the public names, which it imports on demand
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) > 100


def test_two_classes_never_share_a_name():
    trees = [tree for module, tree in TREES.items() if module != "paddle_trainer.formers"]  # it mirrors `nlp`
    counts = Counter(node.name.lstrip("_") for tree in trees for node in nodes(tree, ast.ClassDef))
    assert [name for name, count in counts.items() if count > 1] == []


def test_only_compat_uses_the_private_attributes_of_others():
    found = []
    for module, tree in outside_compat().items():
        attributes = nodes(tree, ast.Attribute)
        own = {
            node.attr for node in attributes if isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self"
        }
        own |= {node.name for node in nodes(tree, ast.FunctionDef)}
        own |= {node.id for node in nodes(tree, ast.Name) if isinstance(node.ctx, ast.Store)}
        for node in attributes:
            is_private = node.attr.startswith("_") and not node.attr.endswith("__")
            if is_private and node.attr not in own | PYTHONS_OWN and ast.unparse(node.value) not in ("self", "super()"):
                found.append(f"{module}:{node.lineno} {node.attr}")
    assert not found, found


def test_only_compat_names_a_function_to_patch():
    patching = {"intercepted", "EntryPoint", "PrivateName", "PrivateAttribute"}
    for module, tree in outside_compat().items():
        assert not patching & {ast.unparse(call.func) for call in nodes(tree, ast.Call)}, module
