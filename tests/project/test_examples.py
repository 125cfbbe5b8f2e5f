"""Runs the examples as a user would."""

import os
import re
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import save_file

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
@pytest.mark.parametrize(("photo", "wanted"), [("chelsea", "cat"), ("coffee", "cup")])
def test_the_detector_finds_what_is_in_the_photograph(tmp_path, photo, wanted):
    printed = run(
        "detect.py", photo, cwd=tmp_path, HF_HUB_OFFLINE=os.environ.get("HF_HUB_OFFLINE", "0")
    )
    if printed.startswith("Skipping"):
        pytest.skip(printed)
    x1, y1, x2, y2 = map(
        int, re.search(rf"  {wanted} (?:9\d|100)% +\[(.*)\]", printed)[1].split(",")
    )
    picture = Image.open(tmp_path / "out" / f"{photo}_detections.png")
    assert x1 < picture.width / 2 < x2 and y1 < picture.height / 2 < y2


@pytest.mark.slow
def test_the_detector_refuses_other_weights(tmp_path):
    save_file({"other": np.zeros(1)}, tmp_path / "model.safetensors")
    assert "not the weights of a DETR" in run("detect.py", "--weights", ".", cwd=tmp_path, code=1)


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
