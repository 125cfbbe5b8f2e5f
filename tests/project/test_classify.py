"""`examples/classify.py` and its loaders, on a small seeded ResNet in a folder."""

import os
import subprocess
import sys

import jax
import numpy as np
import pytest
from flax import traverse_util
from PIL import Image
from safetensors.numpy import save_file

from examples import photos, resnet, vit
from tests.support import ROOT, assert_close, models, random

_TIMM_NAMES = {"kernel": "weight", "scale": "weight", "mean": "running_mean", "var": "running_var"}


@pytest.fixture(scope="module")
def small():
    return models.from_linen(resnet.ResNet((1, 1, 1, 1), classes=7, width=4), (32, 32, 3))


@pytest.fixture
def folder(small, tmp_path):
    state = {}
    for (_, *modules, leaf), value in traverse_util.flatten_dict(small.weights).items():
        name = ".".join([*(m.replace("_", ".") for m in modules), _TIMM_NAMES.get(leaf, leaf)])
        state[name] = np.ascontiguousarray(
            value.transpose(3, 2, 0, 1) if value.ndim == 4 else value.T
        )
    save_file(state, tmp_path / "model.safetensors")
    return tmp_path


def classify(*args, **environment):
    command = [sys.executable, ROOT / "examples" / "classify.py", *args]
    paths = os.pathsep.join([str(ROOT), *sys.path])
    environment = {**os.environ, "PYTHONPATH": paths, **environment}
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)


def test_it_prints_the_report_the_classes_and_the_speed_up(small, folder):
    done = classify("coffee", "--weights", folder)
    assert done.returncode == 0, done.stderr
    logits = jax.jit(small.apply)(small.weights, photos.preprocess(photos.load("coffee")))
    assert (
        done.stdout.partition("coffee is:\n")[2]
        .splitlines()[0]
        .endswith(f"class {logits.argmax()}")
    )
    assert "conv 7x7 stride 2x2 + scale + bias + relu" in done.stdout and "as fast" in done.stdout


@pytest.mark.slow
def test_int8_prints_the_error_and_the_speed_up(folder):
    done = classify("--int8", "--weights", folder)
    assert done.returncode == 0, done.stderr
    for part in "int8 conv 7x7", "x our float32", "% of their spread":
        assert part in done.stdout


@pytest.mark.slow
def test_opencl_gives_the_same_labels_in_one_call(small, folder, opencl):
    done = classify("coffee", "--weights", folder, "--backend", opencl)
    assert done.returncode == 0, done.stderr
    logits = jax.jit(small.apply)(small.weights, photos.preprocess(photos.load("coffee")))
    report, _, rest = done.stdout.partition("coffee is:\n")
    labels = [int(line.split()[-1]) for line in rest.splitlines()[:5]]
    assert labels == np.argsort(-logits[0])[:5].tolist()
    assert "Nothing was left in XLA" in report and "Split by" not in report


def test_a_vision_transformer(tmp_path):
    width, layer = vit.HEAD_FEATURES, "vit.encoder.layer.0"
    shapes = {
        "vit.embeddings.patch_embeddings.projection": (width, 3, 8, 8),
        **{f"{layer}.attention.attention.{r}": (width, width) for r in ("query", "key", "value")},
        f"{layer}.attention.output.dense": (width, width),
        f"{layer}.intermediate.dense": (4 * width, width),
        f"{layer}.output.dense": (width, 4 * width),
        **dict.fromkeys((f"{layer}.layernorm_before", f"{layer}.layernorm_after"), (width,)),
        "vit.layernorm": (width,),
        "classifier": (7, width),
    }
    state = {f"{name}.weight": random(shape) / 8 for name, shape in shapes.items()}
    state |= {f"{name}.bias": random(shape[:1]) / 8 for name, shape in shapes.items()}
    state["vit.embeddings.cls_token"] = random((1, 1, width))
    state["vit.embeddings.position_embeddings"] = random((1, 65, width))
    save_file(state, tmp_path / "model.safetensors")
    done = classify("coffee", "--weights", tmp_path)
    assert done.returncode == 0, done.stderr
    assert "layer norm" in done.stdout and "attention1" in done.stdout
    assert float(done.stdout.split("differ by ")[1].split()[0]) < 1e-5


def test_offline_it_says_so_and_succeeds(tmp_path):
    done = classify(HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(tmp_path))
    assert done.returncode == 0 and done.stdout.startswith("Skipping the classifier")


def test_weights_survive_the_round_trip(small, folder):
    assert_close(resnet.load(str(folder))[1], small.weights, 0)


def test_bad_weights_get_a_clear_error(tmp_path):
    with pytest.raises(resnet.WeightsError, match=r"has no model\.safetensors"):
        resnet.load(str(tmp_path))
    (tmp_path / "model.safetensors").write_text("not weights")
    with pytest.raises(resnet.WeightsError, match="cannot read"):
        resnet.load(str(tmp_path))
    save_file({"other": np.zeros(1)}, tmp_path / "model.safetensors")
    with pytest.raises(resnet.WeightsError, match="not the weights of a plain ResNet"):
        resnet.load(str(tmp_path))


def test_photographs_of_any_mode_and_bad_ones(tmp_path):
    Image.new("LA", (5, 9), 200).save(tmp_path / "grey.png")
    assert photos.preprocess(photos.load(tmp_path / "grey.png")).shape == (1, 224, 224, 3)
    (tmp_path / "text.jpg").write_text("not an image")
    for name, message in ("text.jpg", "cannot read"), ("missing.jpg", "is not a file"):
        with pytest.raises(photos.PhotoError, match=message):
            photos.load(tmp_path / name)
