"""Imports run one way, folders stay a map, and the released interface stays as programs know it."""

import ast
import dataclasses
import graphlib
import inspect
import json
import os

import pytest

import acl_jax as acl
from tests.support import ROOT

BELOW = {
    "tensor": set(),
    "ir": {"tensor"},
    "core": {"tensor", "ir"},
    "regions": {"tensor", "ir", "core"},
    "ops": {"tensor", "ir", "core", "regions"},
    "backends": {"storage", "tensor", "ir", "core", "regions"},
    "graph": {"storage", "tensor", "ir", "core", "regions", "ops", "backends"},
    "device": {"tensor", "ir", "core", "regions", "backends", "graph"},
}
FOR_ALL = {"errors", "compat"}
MOST_FILES = 22
# Each folder that is divided by family, and those of its folders that are something else.
BY_FAMILY = {
    "acl_jax/backends/cpu": set(),
    "acl_jax/backends/gpu": {"glue"},
    "kernels/cpu": {"base", "simd", "gemm"},
    "kernels/opencl": {"prelude", "glue"},
    "tests/ops": set(),
}
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "acl_jax").rglob("*.py")
}
RELEASED = json.loads((ROOT / "tests/data/interface.json").read_text())


def imported(source):
    """The modules of ours that the source imports anywhere: also for types, and in functions."""
    names = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            inner = [f"{node.module}.{alias.name}" for alias in node.names]
            names |= {name if name in MODULES else node.module for name in inner}
    return names & MODULES.keys()


IMPORTS = {name: imported(path.read_text()) for name, path in MODULES.items()}


def folders_in(path):
    """Those with source in them, which leaves out caches."""
    sources = (
        each for each in (ROOT / path).glob("*/*") if each.suffix in (".py", ".cc", ".cl", ".h")
    )
    return {each.parent.name for each in sources}


@pytest.mark.parametrize(
    "source",
    [
        "import acl_jax.core.call",
        "from acl_jax.core import call",
        "if TYPE_CHECKING:\n    from acl_jax.core.call import Call",
        "def function():\n    import acl_jax.core.call as call",
    ],
)
def test_every_kind_of_import_is_seen(source):
    assert imported(source) == {"acl_jax.core.call"}


def test_every_package_has_its_place():
    assert folders_in("acl_jax") - {"_native"} == BELOW.keys()


@pytest.mark.parametrize("package", BELOW)
def test_a_package_imports_only_from_those_below(package):
    for name, path in MODULES.items():
        if path.is_relative_to(ROOT / "acl_jax" / package):
            used = {each.removeprefix("acl_jax.").partition(".")[0] for each in IMPORTS[name]}
            assert used <= {package, *BELOW[package], *FOR_ALL}, path


def test_no_modules_import_each_other():
    assert set(graphlib.TopologicalSorter(IMPORTS).static_order()) == MODULES.keys()


def test_only_compat_imports_what_is_private_to_jax():
    private = [name for name, path in MODULES.items() if "jax._src" in path.read_text()]
    assert private == ["acl_jax.compat"]


@pytest.mark.parametrize("top", ["acl_jax", "kernels", "lowering", "tests"])
def test_no_folder_is_crowded(top):
    for folder, inside, files in os.walk(ROOT / top):
        inside[:] = set(inside) - {"__pycache__", "_native", "data"}
        assert len(files) <= MOST_FILES, folder


@pytest.mark.parametrize("path", BY_FAMILY)
def test_a_family_has_one_name(path):
    assert folders_in(path) - BY_FAMILY[path] == folders_in("acl_jax/ops")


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
