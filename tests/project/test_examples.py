"""Runs the examples as a user would. Those that need trained weights get seeded ones."""

import os
import re
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from tests.conftest import require
from tests.support import ROOT, random


def run(script, *args, cwd, code=0, **environment):
    # Only the package is importable, as after `pip install`.
    (cwd / "site").mkdir(exist_ok=True)
    if not (cwd / "site" / "acl_jax").exists():
        (cwd / "site" / "acl_jax").symlink_to(ROOT / "acl_jax")
    path = os.pathsep.join([str(cwd / "site"), *(p for p in sys.path if p and p != str(ROOT))])
    done = subprocess.run(
        [sys.executable, ROOT / "examples" / script, *args],
        cwd=cwd,
        env={**os.environ, "PYTHONPATH": path, "HF_HUB_OFFLINE": "1", **environment},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == code, done.stderr
    return done.stdout + done.stderr


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    """A folder with a ResNet-18 in timm's format."""
    from safetensors.numpy import save_file

    state = {"fc.weight": 0.05 * random((1000, 512)), "fc.bias": np.zeros(1000, "f4")}

    def layer(conv, norm, filters, channels, size):
        state[f"{conv}.weight"] = random((filters, channels, size, size)) / np.float32(
            size * channels**0.5
        )
        for name, value in ("weight", 1), ("bias", 0), ("running_mean", 0), ("running_var", 1):
            state[f"{norm}.{name}"] = np.full(filters, value, "f4")

    layer("conv1", "bn1", 64, 3, 7)
    for stage, block in np.ndindex(4, 2):
        name, width = f"layer{stage + 1}.{block}", 64 << stage
        channels = width // 2 if stage and not block else width
        layer(f"{name}.conv1", f"{name}.bn1", width, channels, 3)
        layer(f"{name}.conv2", f"{name}.bn2", width, width, 3)
        if channels != width:
            layer(f"{name}.downsample.0", f"{name}.downsample.1", width, channels, 1)
    folder = tmp_path_factory.mktemp("weights")
    save_file(state, folder / "model.safetensors")
    return str(folder)


@pytest.mark.slow
def test_five_operators(tmp_path, opencl):
    Image.fromarray(random((41, 57), np.uint8)).save(tmp_path / "grey photo.png")
    printed = run("five_operators.py", "grey photo.png", cwd=tmp_path)
    assert "The results are identical" in printed
    assert "not run" not in printed
    assert len(list((tmp_path / "out").glob("*.png"))) == 6
    assert "is not a file" in run("five_operators.py", "missing.jpg", cwd=tmp_path, code=1)


@pytest.mark.slow
@pytest.mark.parametrize("device", [None, "opencl"])
def test_train_digits(tmp_path, device):
    options = ["--device", require(device)] if device else []
    lines = run("train_digits.py", "--epochs", "3", *options, cwd=tmp_path).splitlines()
    accuracies = [float(line.split("accuracy ")[1].split("%")[0]) for line in lines[:2]]
    assert min(accuracies) > 75


@pytest.mark.slow
def test_detect(tmp_path, weights):
    run("detect.py", "--weights", weights, cwd=tmp_path)
    (picture,) = (tmp_path / "out").iterdir()
    assert Image.open(picture).size[0] > 100


@pytest.mark.slow
def test_data_parallel_matches_one_process_and_a_second_start_compiles_nothing(tmp_path):
    line = r"process (\d), (.+): (\d+) kernels, collectives \[(.*)\], (\S+) from one process"
    for found in 0, 2:
        printed = run("data_parallel.py", "--cache", "cache", cwd=tmp_path)
        programs = sorted(re.findall(line, printed))
        names = [(process, name) for process in "01" for name in ("inference", "training step")]
        assert [program[:2] for program in programs] == names
        for _, name, kernels, collectives, error in programs:
            assert int(kernels) >= (3 if name == "inference" else 8)
            assert collectives == "'all-reduce'"  # of statistics and gradients; nothing is gathered
            assert float(error) < 1e-4
        assert printed.count(f"cache: {found} of 2 programs found") == 2
