"""`accelerate_keras` gives what the plain model gives."""

import os
import pickle
import subprocess
import sys

import numpy as np
import pytest

import acl_jax as acl
from tests.support import assert_close, random

os.environ["KERAS_BACKEND"] = "jax"
import keras
from keras import layers

X, LABELS = random((8, 10, 10, 3)), np.arange(8) % 4


def twins(build, loss="sparse_categorical_crossentropy", **options):
    """The same model twice, and the first one accelerated."""
    models = []
    for _ in range(2):
        keras.utils.set_random_seed(0)
        models.append(build())
        models[-1].compile(keras.optimizers.SGD(0.1), loss, **options)
    assert acl.accelerate_keras(models[0]) is models[0]
    return models


def classifier():
    return keras.Sequential(
        [
            keras.Input(X.shape[1:]),
            layers.Conv2D(8, 3, use_bias=False, kernel_regularizer="l2"),
            layers.BatchNormalization(momentum=0.5),
            layers.ReLU(),
            layers.Dropout(0.3, seed=1),
            layers.GlobalAveragePooling2D(),
            layers.Dense(4, activation="softmax"),
        ]
    )


def test_it_follows_training_and_set_weights(cpu_kernels):
    fast, plain = twins(classifier, metrics=["accuracy"])

    def compare(run, kernel="conv"):
        cpu_kernels.clear()
        assert_close(run(fast), run(plain), 1e-4)
        assert kernel is None or kernel in cpu_kernels

    compare(lambda m: m.predict(X, batch_size=3, verbose=0), "pack_panels")  # closed over
    options = {"batch_size": 4, "shuffle": False, "verbose": 0, "epochs": 2}
    compare(lambda m: m.fit(X, LABELS, **options).history, "conv_weight_adjoint")
    compare(lambda m: m.get_weights(), None)
    compare(lambda m: m.evaluate(X, LABELS, verbose=0))
    compare(lambda m: m.predict_on_batch(X[:2]))
    assert "pack_panels" not in cpu_kernels  # weights that have changed are arguments for a while
    compare(lambda m: m.predict(np.tile(X, (2, 1, 1, 1)), batch_size=2, verbose=0), "pack_panels")
    for model in fast, plain:
        model.set_weights([0.5 * w for w in model.get_weights()])
    compare(lambda m: m.predict_on_batch(X[:2]), None)


def test_it_saves_and_is_copied_as_a_plain_model(tmp_path):
    fast = acl.accelerate_keras(classifier())
    want = fast.predict(X, verbose=0)
    fast.save(tmp_path / "model.keras")
    for copy in keras.saving.load_model(tmp_path / "model.keras"), pickle.loads(pickle.dumps(fast)):
        assert "stateless_call" not in vars(copy)
        assert_close(copy.predict(X, verbose=0), want)


def test_masks_reach_the_loss():
    def tagger():
        steps = layers.Embedding(9, 8, mask_zero=True), layers.Dense(4, activation="softmax")
        return keras.Sequential([keras.Input((5,), dtype="int32"), *steps])

    tokens = np.int32([[3, 1, 0, 0, 0], [2, 8, 7, 4, 0]])
    fast, plain = (model.evaluate(tokens, tokens % 4, verbose=0) for model in twins(tagger))
    assert_close(fast, plain)


@pytest.mark.parametrize("steps", [1, 2])
def test_state_that_predict_changes_goes_on_changing(steps):
    class AlwaysOn(layers.Dropout):
        def call(self, x, training=False):
            return super().call(x, training=True)

    def sampler():
        x = keras.Input(X.shape[1:])
        return keras.Model(x, {"y": AlwaysOn(0.5, seed=1)(layers.Conv2D(8, 3)(x))})

    fast, plain = (
        [model.predict(X, batch_size=2, verbose=0)["y"] for _ in range(2)]
        for model in twins(sampler, "mse", steps_per_execution=steps)
    )
    assert_close(fast, plain)
    assert not np.array_equal(*fast)


def test_mistakes_are_told_what_to_do(monkeypatch):
    model = classifier()
    for method in model.predict, model.fit:
        with pytest.raises(acl.ValidationError, match=r"call acl\.accelerate_keras\(model\)"):
            acl.accelerate(method)
    with pytest.raises(acl.ValidationError, match=r"must be a keras\.Model"):
        acl.accelerate_keras(model.layers[0])
    with pytest.raises(acl.ValidationError, match="precision must be one of"):
        acl.accelerate_keras(model, precision="half")
    monkeypatch.setattr(keras.backend, "backend", lambda: "torch")
    with pytest.raises(acl.ValidationError, match="set KERAS_BACKEND=jax"):
        acl.accelerate_keras(model)


@pytest.mark.slow
def test_importing_acl_jax_does_not_import_keras():
    check = "import sys, acl_jax; assert 'keras' not in sys.modules"
    subprocess.run([sys.executable, "-c", check], check=True)
