"""The manual's code runs, its links lead somewhere, and its tables of operators are true."""

import inspect
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import acl_jax as acl
from acl_jax.backends.gpu import tuning_cache
from tests.conftest import require
from tests.support import ROOT, random, random_rois

PAGES = [*sorted(ROOT.glob("[CR]*.md")), *sorted((ROOT / "docs").glob("*.md"))]
REFERENCE = (ROOT / "docs/operators.md").read_text()


def blocks(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.S)


class Model(nn.Module):
    @nn.compact
    def __call__(self, x, train=False):
        x = nn.relu(nn.BatchNorm(not train)(nn.Conv(8, (3, 3))(x)))
        return nn.Dense(4)(x.mean((1, 2)))


def readers_names():
    """What the pages take a reader to have already."""
    images, model = random((2, 8, 8, 4)), Model()
    rois = random_rois(6, images.shape, 1, seed=0)
    return {
        **{"acl": acl, "jax": jax, "jnp": jnp},
        **{"model": model, "variables": model.init(jax.random.key(0), images)},
        **{"images": images, "features": images, "batches": [(images,)]},
        **{"w": random((3, 3, 4, 8)), "bias": random(8), "rois": rois},
        **{"boxes": jnp.asarray(rois[:, 1:]), "scores": random(6), "labels": np.arange(6) % 2},
    }


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if blocks(page) and page.name != "recipes.md"],  # see test_recipes.py
    ids=lambda page: page.name,
)
def test_the_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tuning_cache, "path", lambda: tmp_path / "tuning.json")
    names = readers_names()
    images, variables = names["images"], names["variables"]
    for block in blocks(page):
        if '"opencl"' in block:
            require("opencl")
        exec(block, names)
        if fast := names.get("fast"):
            want = names["model"].apply(variables, images)
            np.testing.assert_allclose(fast(images), want, atol=0.05 * np.abs(want).max())
    if "both" in names:
        assert names["both"][0, 4, 4].tolist() == [36] * 6 + [1] * 4


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", t).replace(" ", "-") for t in titles]


def test_the_reference_has_every_public_name_with_its_parameters():
    listed = "".join(re.findall(r"```text\n(.*?)```", REFERENCE, re.S))
    for name in acl.__all__:
        thing = getattr(acl, name)
        if inspect.isclass(thing):
            assert re.search(rf"\b{name}\b", REFERENCE)
            continue
        written = re.search(rf"^{name}\((.*?)\)( +#.*?)?$", listed, re.S | re.M)
        assert written, name
        given = re.findall(r"(?:^|, |\n +)\**([a-z_]+)(?==|,|$)", written[1])
        shared = ("backend", "layout", "precision", "out", "out_quantization")
        parameters = inspect.signature(thing).parameters
        assert [p for p in given if p not in shared] == [p for p in parameters if p not in shared]


def _weights(x, *shape):
    values = jnp.ones(shape, x.dtype)
    return acl.QTensor(values, x.quantization) if isinstance(x, acl.QTensor) else values


def _flat(x):
    return jax.tree.map(lambda values: values.reshape(-1, 4), x)


ROIS = np.array([[0, 0, 0, 2, 2]], np.float32)
# For each operator with a kernel: its arguments, given an image of shape (4, 4, 4, 4).
ARGUMENTS = {
    **dict.fromkeys(("pad", "fill_border"), lambda x: (x, 1)),
    **dict.fromkeys(("space_to_batch", "batch_to_space", "resize"), lambda x: (x, 2)),
    **dict.fromkeys(("space_to_depth", "depth_to_space", "channel_shuffle"), lambda x: (x, 2)),
    **dict.fromkeys(("conv2d", "conv2d_transpose"), lambda x: (x, _weights(x, 3, 3, 4, 4))),
    **dict.fromkeys(("roi_pool", "roi_align", "crop_and_resize"), lambda x: (x, ROIS, 2)),
    "depthwise_conv2d": lambda x: (x, _weights(x, 3, 3, 4)),
    "fully_connected": lambda x: (x, _weights(x, 4, 4)),
    "multiscale_roi_align": lambda x: ([x, x], ROIS, 2, [1, 0.5]),
    "pool2d": lambda x: (x, "max", 2),
    "adaptive_pool2d": lambda x: (x, "avg", 3),
    "max_unpool2d": lambda x: (x, np.zeros(x.shape, np.int32), 8),
    "grid_sample": lambda x: (x, np.zeros((4, 2, 2, 2), np.float32)),
    "pool3d": lambda x: (x, "max", 2),
    **dict.fromkeys(("conv3d", "conv3d_transpose"), lambda x: (x, _weights(x, 3, 3, 3, 4, 4))),
    **dict.fromkeys(("layer_norm", "rms_norm", "instance_norm", "softmax"), lambda x: (x,)),
    "group_norm": lambda x: (x, 2),
    "matmul": lambda x: (x, x),
    "attention": lambda x: (x, x, x),
    "local_response_norm": lambda x: (x,),
    "nms": lambda x: (_flat(x), jnp.ones(64, x.dtype), 0.5),
    "gemmlowp": lambda x: (_flat(x), jnp.ones((4, 4), x.dtype)),
}
KINDS = {
    "f": ("float32", "float16", "bfloat16"),
    "f64": ("float64",),
    "i8": ("int8", "uint8"),
    "i": ("int16", "uint16", "int32"),
    "wide": ("uint32", "int64", "uint64"),
    "q8": ("qint8", "quint8"),
    "other": ("bool", "complex64"),
}


def has_kernel(operator, dtype, backend):
    x = jnp.ones((4, 4, 4, 4), dtype.removeprefix("q"))
    x = acl.QTensor(x, acl.QuantizationInfo(0.5, 0, x.dtype)) if dtype[0] == "q" else x
    try:
        run = lambda x: getattr(acl, operator)(*ARGUMENTS[operator](x), backend=backend)  # noqa: E731
        return "acl_" in str(jax.make_jaxpr(run)(x))
    except (acl.BackendError, acl.ValidationError):
        return False


@pytest.mark.parametrize(("column", "backend"), [(1, "cpu"), (2, "opencl"), (3, "gles")])
def test_the_table_of_kernels(column, backend, x64):
    require(backend)
    section = REFERENCE.partition("## What runs where")[2].partition("\n## ")[0]
    claimed = {}
    for row in re.findall(r"^\| (`.*) \|$", section, re.M):
        cells = [cell.strip() for cell in row.split("|")]
        kinds = KINDS if cells[column] == "all" else re.findall(r"\w+", cells[column])
        for operator in re.findall(r"`(\w+)`", cells[0]):
            claimed[operator] = [dtype for kind in kinds for dtype in KINDS[kind]]
    every = [dtype for dtypes in KINDS.values() for dtype in dtypes]
    assert claimed == {op: [d for d in every if has_kernel(op, d, backend)] for op in ARGUMENTS}


def acl_table():
    section = (ROOT / "docs/porting.md").read_text().partition("## All of ACL's operators")[2]
    rows = re.findall(r"^\| (\w.*?) \| (.*) \|$", section, re.M)[1:]
    return [(names.split(", "), re.findall("`(.*?)`", lines)) for names, lines in rows]


def test_each_of_acls_operators_is_listed_once():
    names = [name for names, _ in acl_table() for name in names]
    assert len(set(names)) == len(names) == 97
    assert all("LSTM" in name for names, lines in acl_table() if not lines for name in names)


def test_the_lines_for_acls_operators_run():
    lines = [line for _, lines in acl_table() for line in lines]
    functions = {line for line in lines if re.fullmatch(r"acl\.\w+", line)}
    assert {line.removeprefix("acl.") for line in functions} <= set(acl.__all__)
    x, y = (random((2, 5, 6, 4), seed=seed) for seed in range(2))
    arrays = {"x": x, "y": y, "b": x > y, "w": random((3, 3, 4, 4)), "m": random((4, 4))}
    arrays |= {"v": 1 + random(4) ** 2, "i": np.int32([3, 0, 1, 1])}

    @jax.jit
    def run(arrays):
        names = {"acl": acl, "jax": jax, "jnp": jnp, "lax": jax.lax, **arrays}
        return [eval(line, names) for line in lines if line not in functions]

    assert all(each.size and np.isfinite(each).all() for each in jax.tree.leaves(run(arrays)))
