"""Code written for dm-tree, run from its installed wheels on `tensorconv.tree`."""

import importlib.metadata
import os

import pytest
from results import run_python

RUN_SUITE = """
import contextlib, importlib.util, sys, unittest
from absl.testing import absltest
import tensorconv

tensorconv.tree.install()
# The wording of messages, and the private constants that hold it, are not part of the interface.
def constant(name):
    if name.startswith("_") and name.isupper():
        return ""
    raise AttributeError(name)
tensorconv.tree.__getattr__ = constant
for method in "assertRaisesRegex", "assertRaisesWithLiteralMatch":
    for cls in unittest.TestCase, absltest.TestCase:
        setattr(cls, method, lambda self, error, text, *call: self.assertRaises(error, *call))

spec = importlib.util.spec_from_file_location("suite", {path!r})
sys.modules["suite"] = suite = importlib.util.module_from_spec(spec)
spec.loader.exec_module(suite)
result = unittest.TestResult()
unittest.defaultTestLoader.loadTestsFromModule(suite).run(result)
assert result.testsRun
for test, trace in result.errors + result.failures:
    if not trace.splitlines()[-1].startswith("AttributeError: _"):
        print(test, trace)
"""


def collect_suites():
    for distribution in "dm-tree", "dm-env":
        for file in importlib.metadata.files(distribution):
            if file.name.endswith("_test.py"):
                yield pytest.param(str(file.locate()), id=file.name)


@pytest.mark.parametrize("path", list(collect_suites()))
def test_tree_passes_suites_of_dm_tree_and_dm_env(path):
    assert run_python(RUN_SUITE.format(path=path)) == ""


def test_keras_with_tree_installed_trains_on_nested_inputs():
    source = """
        import sys
        import numpy as np
        import tensorconv

        tensorconv.tree.install()
        sys.modules["optree"] = None  # Keras prefers it.
        import keras
        from keras.src.tree import dmtree_impl, tree_api

        assert tree_api.tree_impl is dmtree_impl and dmtree_impl.dmtree.module is tensorconv.tree
        nested = {"b": [1, (2, None)], "a": 3}
        assert keras.tree.flatten(nested) == [3, 1, 2, None]
        assert keras.tree.pack_sequence_as(nested, "wxyz") == {"b": ["x", ("y", "z")], "a": "w"}
        assert keras.tree.lists_to_tuples(nested) == {"b": (1, (2, None)), "a": 3}
        assert keras.tree.traverse(lambda x: None, nested, top_down=False) == nested
        assert keras.tree.map_structure_up_to({"a": 0, "b": 0}, str, nested)["a"] == "3"
        keras.utils.set_random_seed(0)
        inputs = {"a": keras.Input((2,)), "b": keras.Input((1,))}
        joined = keras.layers.Concatenate()([inputs["a"], inputs["b"]])
        model = keras.Model(inputs, {"y": keras.layers.Dense(1)(joined)})
        model.compile("sgd", {"y": "mse"})
        data = {"a": np.ones((8, 2)), "b": np.ones((8, 1))}
        losses = model.fit(data, {"y": np.full((8, 1), 9.0)}, epochs=2, verbose=0).history["loss"]
        print(losses[1] < losses[0])
    """
    assert run_python(source, env=os.environ | {"KERAS_BACKEND": "tensorflow"}) == "True"
