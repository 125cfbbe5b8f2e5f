"""Imports run one way, and the released interface stays as programs know it."""

import ast
import dataclasses
import graphlib
import inspect
import json

import pytest

import acl_jax as acl
from tests.support import ROOT

BELOW = {
    "tensor": {"errors"},
    "core": {"errors", "tensor"},
    "ops": {"errors", "tensor", "core"},
    "backends": {"errors", "storage", "tensor", "core"},
    "graph": {"errors", "storage", "tensor", "core", "ops", "backends"},
}
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "acl_jax").rglob("*.py")
}
RELEASED = json.loads((ROOT / "tests/data/interface.json").read_text())


def imported(statements):
    """The modules of ours that these statements import."""
    names = [
        (statement.module, f"{statement.module}.{alias.name}")
        for statement in statements
        if isinstance(statement, ast.ImportFrom)
        for alias in statement.names
    ]
    return {inner if inner in MODULES else outer for outer, inner in names} & MODULES.keys()


@pytest.mark.parametrize("package", BELOW)
def test_a_package_imports_only_from_those_below(package):
    for path in (ROOT / "acl_jax" / package).rglob("*.py"):
        used = {name.split(".")[1] for name in imported(ast.walk(ast.parse(path.read_text())))}
        assert used <= {package, *BELOW[package]}, path


def test_no_modules_import_each_other():
    graph = {name: imported(ast.parse(path.read_text()).body) for name, path in MODULES.items()}
    assert set(graphlib.TopologicalSorter(graph).static_order()) == MODULES.keys()


def parameters(function):
    """Each as it is written in a `def`, less its type."""

    def written(p):
        default = p.default if p.default is p.empty else getattr(p.default, "__name__", p.default)
        text = str(p.replace(annotation=p.empty, default=default))
        return "keyword " * (p.kind is p.KEYWORD_ONLY) + text

    return [written(p) for p in inspect.signature(function).parameters.values() if p.name != "self"]


def test_every_public_name_is_on_record():
    assert sorted(acl.__all__) == sorted(name for name in RELEASED if "." not in name)


@pytest.mark.parametrize("name", RELEASED)
def test_what_was_released_is_still_there(name):
    owner, _, member = name.partition(".")
    thing, released = getattr(acl, owner), RELEASED[name]
    if released is None:  # an attribute, or a class that users do not construct
        fields = dataclasses.fields(thing) if dataclasses.is_dataclass(thing) else ()
        assert not member or member in {*dir(thing), *(field.name for field in fields)}
        return
    now = parameters(getattr(thing, member) if member else thing)
    positional = [p for p in released if not p.startswith(("keyword ", "**"))]
    assert now[: len(positional)] == positional
    assert set(released) <= set(now)
    assert all("=" in p for p in set(now) - set(released))
