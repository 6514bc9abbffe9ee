"""Pickles name only public paths, so they load in either core and in later releases."""

import base64
import collections
import json
import os
import pickle
import re
import types
from pathlib import Path

import pickle_samples
import pytest
from results import run_python

import tensorconv as tc

STRUCTURE = {
    "b": [0, (0,)],
    "a": collections.OrderedDict(z=0, y=collections.deque([0], 3)),
    1: collections.defaultdict(list, k=types.MappingProxyType({"m": 0})),
}
SAMPLES = {
    "TreeDef": (
        tc.nest.treedef(STRUCTURE),
        "gASVjwEAAAAAAACMD3RlbnNvcmNvbnYubmVzdJSMB1RyZWVEZWaUk5RLAUsFXZQoKIwHbWFwcGluZ5SMCGJ1aWx0"
        "aW5zlIwEZGljdJSTlClLA0sBjAFhlIwBYpSHlH2UKGgJTmgITksBTnVLAHSUKGgEjAtjb2xsZWN0aW9uc5SMC2Rl"
        "ZmF1bHRkaWN0lJOUKUsBjAFrlIWUfZRoEE5zKIwRZmFjdG9yeSBhbmQgaXRlbXOUaAWMBGxpc3SUk5R9lH2UdJSG"
        "lEsAdJQoaASMDG1hcHBpbmdwcm94eZQpSwGMAW2UhZR9lGgcTnMojAVpdGVtc5ROfZR9lHSUhpRLAHSUKGgEaA2M"
        "C09yZGVyZWREaWN0lJOUKUsCjAF5lIwBepSGlH2UKGgoTmgnTnVLAXSUKIwIc2VxdWVuY2WUaA2MBWRlcXVllJOU"
        "KUsBTiiMEGl0ZW1zIGFuZCBtYXhsZW6USwN9lH2UdJRLAHSUKGgsaBUpSwJOTksCdJQoaCxoBYwFdHVwbGWUk5Qp"
        "SwFOTksBdJRlh5RSlC4=",
    ),
    "Pad": (
        tc.Pad(-1, side="left", length=4, mask="real"),
        "gASVNgAAAAAAAACMCnRlbnNvcmNvbnaUjANQYWSUk5QpgZRdlChK/////4wEbGVmdJRLBEsBiYwEcmVhbJRlYi4=",
    ),
    "Pad on two axes": (
        tc.Pad(1, axis=(0, 1), max_length=8, truncate="left", lengths="n", group="g"),
        "gASVQwAAAAAAAACMCnRlbnNvcmNvbnaUjANQYWSUk5QpgZRdlChLAYwFcmlnaHSUTksBjARsZWZ0lE5LAEsBhpRL"
        "CIwBbpSMAWeUZWIu",
    ),
    "Pack": (
        tc.Pack(offsets="o", positions="p", segments="s"),
        "gASVKwAAAAAAAACMCnRlbnNvcmNvbnaUjARQYWNrlJOUKYGUXZQojAFvlIwBcJSMAXOUZWIu",
    ),
    "ConversionError": (
        tc.ConversionError("value[1]: 300 does not fit uint8", (1,)),
        "gASVXwAAAAAAAACMEXRlbnNvcmNvbnYuZXJyb3JzlIwPQ29udmVyc2lvbkVycm9ylJOUjCB2YWx1ZVsxXTogMzAw"
        "IGRvZXMgbm90IGZpdCB1aW50OJSFlFKUfZSMBHBhdGiUSwGFlHNiLg==",
    ),
    "TensorShape": (
        tc.TensorShape([2, None]),
        "gASVJwAAAAAAAACMCnRlbnNvcmNvbnaUjAtUZW5zb3JTaGFwZZSTlEsCToaUhZRSlC4=",
    ),
    "unknown shape": (
        tc.TensorShape(None),
        "gASVIwAAAAAAAACMCnRlbnNvcmNvbnaUjAtUZW5zb3JTaGFwZZSTlE6FlFKULg==",
    ),
    "TensorSpec": (
        tc.TensorSpec([None, 3], "float32"),
        "gASVZAAAAAAAAACMCnRlbnNvcmNvbnaUjApUZW5zb3JTcGVjlJOUKYGUTksDhpSMBW51bXB5lIwFZHR5cGWUk5SM"
        "AmY0lImIh5RSlChLA4wBPJROTk5K/////0r/////SwB0lGKMA2NwdZSHlGIu",
    ),
    "EagerTensor": (
        tc.constant([[1, 2]], "int16"),
        "gASVsAAAAAAAAACMCnRlbnNvcmNvbnaUjAtFYWdlclRlbnNvcpSTlIwWbnVtcHkuX2NvcmUubXVsdGlhcnJheZSM"
        "DF9yZWNvbnN0cnVjdJSTlIwFbnVtcHmUjAduZGFycmF5lJOUSwCFlEMBYpSHlFKUKEsBSwFLAoaUaAaMBWR0eXBl"
        "lJOUjAJpMpSJiIeUUpQoSwOMATyUTk5OSv////9K/////0sAdJRiiUMEAQACAJR0lGKFlFKULg==",
    ),
    "text tensor": (
        tc.constant(["a", "é"]),
        "gASVxQAAAAAAAACMCnRlbnNvcmNvbnaUjAtFYWdlclRlbnNvcpSTlIwWbnVtcHkuX2NvcmUubXVsdGlhcnJheZSM"
        "DF9yZWNvbnN0cnVjdJSTlIwFbnVtcHmUjAduZGFycmF5lJOUSwCFlEMBYpSHlFKUKEsBSwKFlIwVbnVtcHkuX2Nv"
        "cmUuX2ludGVybmFslIweX2NvbnZlcnRfdG9fc3RyaW5nZHR5cGVfa3dhcmdzlJOUSwGFlFKUiV2UKIwBYZSMAsOp"
        "lGV0lGKFlFKULg==",
    ),
    "Variable": (
        tc.Variable([0.5]),
        "gASVyQAAAAAAAACMCnRlbnNvcmNvbnaUjAhWYXJpYWJsZZSTlCmBlGgAjAtFYWdlclRlbnNvcpSTlIwWbnVtcHku"
        "X2NvcmUubXVsdGlhcnJheZSMDF9yZWNvbnN0cnVjdJSTlIwFbnVtcHmUjAduZGFycmF5lJOUSwCFlEMBYpSHlFKU"
        "KEsBSwGFlGgJjAVkdHlwZZSTlIwCZjiUiYiHlFKUKEsDjAE8lE5OTkr/////Sv////9LAHSUYolDCAAAAAAAAOA/"
        "lHSUYoWUUpR9lIaUYi4=",
    ),
    "OpDef": (
        tc.OpDef("f", {"x": "N * T"}, {"N": "int", "T": "{half} = half"}, {"y": "T"}),
        "gASVZgAAAAAAAACMCnRlbnNvcmNvbnaUjAVPcERlZpSTlCiMAWaUfZSMAXiUjAVOICogVJRzfZQojAFOlIwIaW50"
        "ID49IDGUjAFUlIwTe2Zsb2F0MTZ9ID0gZmxvYXQxNpR1fZSMAXmUaApzdJRSlC4=",
    ),
    "EagerError": (
        tc.EagerError("no graph", ("x",)),
        "gASVRAAAAAAAAACMEXRlbnNvcmNvbnYuZXJyb3JzlIwKRWFnZXJFcnJvcpSTlIwIbm8gZ3JhcGiUhZRSlH2UjARw"
        "YXRolIwBeJSFlHNiLg==",
    ),
}
"""Each is a value, and its pickle as an earlier release wrote it. Never write one again."""

FORMAT_1 = json.loads(Path(__file__).with_name("pickles").joinpath("format_1.json").read_text())
"""Pickles of `pickle_samples`, written by commit 5e83d46. Never write them again."""


def describe_value(value):
    return repr(value), getattr(value, "path", None)


@pytest.mark.parametrize("name", SAMPLES)
def test_dumps_names_only_public_modules(name):
    modules = re.findall(rb"c(tensorconv[\w.]*)\n(\w+)", pickle.dumps(SAMPLES[name][0], 0))
    assert modules
    assert not any(b"._" in b".".join(path) for path in modules)
    assert {module for module, _ in modules} <= {
        b"tensorconv",
        b"tensorconv.nest",
        b"tensorconv.errors",
    }


@pytest.mark.parametrize("name", SAMPLES)
def test_loads_released_pickle_equals_sample(name):
    value, stored = SAMPLES[name]
    assert describe_value(pickle.loads(base64.b64decode(stored))) == describe_value(value)


def test_unflatten_released_treedef_restores_structure():
    treedef = pickle.loads(base64.b64decode(SAMPLES["TreeDef"][1]))
    assert repr(treedef.unflatten([0] * 5)) == repr(STRUCTURE)


def test_pickles_round_trip_through_pure_core():
    values = [value for value, _ in SAMPLES.values()]
    source = f"""
        import pickle
        print(pickle.dumps(pickle.loads({pickle.dumps(values)!r})).hex())
    """
    returned = run_python(source, env=os.environ | {"TENSORCONV_CORE": "pure"})
    assert list(map(describe_value, pickle.loads(bytes.fromhex(returned)))) == list(
        map(describe_value, values)
    )


def describe_containers(value):
    """Return the classes, items and instance attributes of a structure, at every depth."""
    if hasattr(value, "__wrapped__"):
        owner = getattr(value, "_self_owner", None)
        return type(value), owner, describe_containers(value.__wrapped__)
    attributes = repr(sorted(getattr(value, "__dict__", {}).items())), repr(value)
    children = list(map(describe_containers, value)) if type(value) is list else None
    return type(value), children or attributes


@pytest.mark.parametrize("name", FORMAT_1["structures"])
def test_unflatten_stored_treedef_restores_structure(name):
    sample = FORMAT_1["structures"][name]
    treedef = pickle.loads(base64.b64decode(sample["treedef"]))
    expected = pickle_samples.create_structures()[name]
    if "view" in name or name == "range":
        expected = tc.nest.map_structure(
            lambda make_leaf: make_leaf, expected
        )  # Views become lists.
    for loaded in treedef, pickle.loads(pickle.dumps(treedef)):
        restored = loaded.unflatten(sample["leaves"])
        assert describe_containers(restored) == describe_containers(expected)


@pytest.mark.parametrize("name", FORMAT_1["values"])
def test_loads_stored_value_equals_sample(name):
    loaded = pickle.loads(base64.b64decode(FORMAT_1["values"][name]))
    expected = pickle_samples.create_values()[name]
    assert type(loaded) is type(expected)
    assert describe_value(loaded) == describe_value(expected)
    assert getattr(loaded, "__dict__", None) == getattr(expected, "__dict__", None)
