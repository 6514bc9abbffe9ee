"""The record classes of transformers, datasets, TensorDict, pydantic and msgspec."""

import functools
import pickle

import datasets
import msgspec
import numpy as np
import pydantic
import pytest
import tensordict
import tokenizers
import torch
import transformers
from results import assert_same
from tensordict import TensorDict

import tensorconv as tc
from tensorconv import nest


@pytest.fixture(scope="module")
def tokenizer():
    vocabulary = {"[PAD]": 0, "a": 1, "b": 2, "c": 3}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "[PAD]"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="[PAD]")


def test_stack_tokenizer_rows_pads_as_tokenizer_does(tokenizer):
    texts = ["a b c", "b"]
    rows = [tokenizer(text) for text in texts]
    expected = tokenizer(texts, padding=True, return_tensors="np")
    for records in rows, pickle.loads(pickle.dumps(rows)):
        batch = tc.stack(records, pad=0)
        assert_same(batch, expected)
        assert batch.encodings is None
    assert_same(tc.stack([dict(rows[0]), rows[1]], pad=0), dict(expected))
    masked = tc.stack(rows, pad={"input_ids": tc.Pad(mask="mask"), "attention_mask": 0})
    assert (type(masked), masked.encodings) == (transformers.BatchEncoding, None)


@pytest.mark.parametrize("tensor_type", [None, "np", "pt"])
def test_unstack_batch_encoding_gives_each_row_its_encoding(tokenizer, tensor_type):
    batch = tokenizer(["a b c", "c"], padding=True, return_tensors=tensor_type)
    tokens = [["a", "b", "c"], ["c", "[PAD]", "[PAD]"]]
    assert [row.tokens() for row in tc.unstack(batch)] == tokens
    assert [row["x"].tokens() for row in tc.unstack({"x": batch}, copy=True)] == tokens
    assert tc.convert(batch).tokens(1) == tokens[1]
    assert nest.map_structure(lambda x: x, batch).tokens(1) == tokens[1]
    assert tc.concat([batch, batch]).encodings is None


def test_unstack_single_encoding_gives_no_encodings(tokenizer):
    assert [row.encodings for row in tc.unstack(tokenizer("a b"))] == [None, None]


def test_stack_batch_features_keeps_class():
    batch = tc.stack([transformers.BatchFeature({"x": [n]}) for n in (1, 2)])
    assert_same(batch, transformers.BatchFeature({"x": np.array([[1], [2]])}))
    assert batch.convert_to_tensors("pt")["x"].tolist() == [[1], [2]]


def test_stack_lazy_rows_of_datasets_gives_padded_dict():
    rows = []
    dataset = datasets.Dataset.from_dict({"ids": [[1, 2], [3]], "label": [0, 1]})
    dataset.map(rows.append, new_fingerprint="rows")
    assert type(rows[0]).__name__ == "LazyRow"
    expected = {"ids": np.array([[1, 2], [3, 0]]), "label": np.array([0, 1])}
    assert_same(tc.stack(rows[-2:], pad=0), expected)
    assert_same(tc.convert(rows[-1]), {"ids": np.array([3]), "label": np.array(1)})


@tensordict.tensorclass
class Transition:
    obs: torch.Tensor
    extra: object
    name: str
    unset: object = None


def make_tensordict(start=0):
    inner = TensorDict(b=torch.arange(6).reshape(3, 2) + start, batch_size=[3, 2])
    return TensorDict(
        obs=torch.full((3, 2), start, dtype=torch.bfloat16),
        extra=inner,
        name="walk",
        batch_size=[3],
        names=["time"],
    )


def make_tensorclass(start=0):
    return Transition.from_tensordict(make_tensordict(start))


def assert_same_collection(actual, expected):
    assert type(actual) is type(expected)
    assert (actual.batch_size, actual.names) == (expected.batch_size, expected.names)
    actual, expected = (
        actual.to_tensordict(retain_none=False),
        expected.to_tensordict(retain_none=False),
    )
    assert actual["extra"].batch_size == expected["extra"].batch_size
    assert actual.get("name").tolist() == expected.get("name").tolist()
    for key in "obs", ("extra", "b"):
        torch.testing.assert_close(actual[key], expected[key], rtol=0, atol=0)


@pytest.mark.parametrize("make", [make_tensordict, make_tensorclass])
def test_batching_tensor_collection_matches_torch(make):
    rows = [make(0), make(10)]
    assert_same_collection(tc.stack(rows), torch.stack(rows))
    assert_same_collection(tc.stack(rows, to="torch"), torch.stack(rows))
    assert_same_collection(tc.concat(rows), torch.cat(rows))
    assert_same_collection(tc.convert(rows[1]), rows[1])
    for actual, expected in zip(tc.unstack(rows[1]), rows[1].unbind(0), strict=True):
        assert_same_collection(actual, expected)


@pytest.mark.parametrize("make", [make_tensordict, make_tensorclass])
def test_nest_tensor_collection_reads_by_key(make):
    value = make()
    assert list(nest.flatten_to_dict(value, none_is_leaf=False)) == ["extra/b", "name", "obs"]
    leaves, treedef = nest.flatten_with_treedef(value)
    assert_same_collection(pickle.loads(pickle.dumps(treedef)).unflatten(leaves), value)
    sliced = nest.map_structure(lambda x: x[:2] if torch.is_tensor(x) else x, value)
    assert_same_collection(sliced, value[:2])


def test_stack_tensordicts_of_different_lengths_pads_batch_size():
    batch = tc.stack([TensorDict(x=torch.ones(n, 4), batch_size=[n]) for n in (1, 3)], pad=0)
    assert (batch.batch_size, batch["x"].sum().item()) == ((2, 3), 16)


def test_batching_tensordict_with_empty_child_keeps_batch_size():
    row = TensorDict(x=torch.ones(3, 2), empty=TensorDict(batch_size=[3]), batch_size=[3])
    assert tc.stack([row, row]).batch_size == (2, 3)
    assert tc.concat([row, row]).batch_size == (6,)


def test_convert_tensordict_keeps_constants_and_tensors():
    converted = tc.convert(TensorDict(x=torch.ones(3), name="walk", batch_size=[3]), to="jax")
    assert (converted["name"], type(converted["x"])) == ("walk", torch.Tensor)


def test_stack_tensordicts_with_different_names_raises():
    rows = [TensorDict(x=torch.ones(3), batch_size=[3], names=[name]) for name in ("time", "agent")]
    with pytest.raises(tc.StructureError, match="'agent'") as caught:
        tc.stack(rows)
    assert caught.value.path == (1,)


def test_pack_sequence_as_tensordict_keeps_python_values_exact():
    packed = nest.pack_sequence_as(TensorDict(x=torch.ones(2), batch_size=[2]), [0.1])
    assert packed["x"] == 0.1


def test_stack_lazy_stacked_tensordicts_gives_tensordict():
    lazy = tensordict.lazy_stack([TensorDict(x=torch.tensor(n)) for n in (1, 2)])
    batch = tc.stack([lazy, lazy, lazy])
    assert (batch.batch_size, batch["x"].tolist()) == ((3, 2), [[1, 2]] * 3)


class Model(pydantic.BaseModel, frozen=True, extra="allow"):
    label: int = pydantic.Field(alias="Label")
    values: list[float] = [0.5]

    @functools.cached_property
    def total(self):
        return sum(self.values)


class Struct(msgspec.Struct, frozen=True, kw_only=True):
    label: int
    values: list[float]

    def __post_init__(self):
        assert type(self.label) is int


@pytest.mark.parametrize(
    "rows",
    [
        [Model(Label=1), Model(Label=2, values=[1.5])],
        [Struct(label=1, values=[0.5]), Struct(label=2, values=[1.5])],
    ],
)
def test_stack_model_rows_batches_by_field_without_validation(rows):
    batch = tc.stack(rows, to="torch")
    assert type(batch) is type(rows[0])
    assert (batch.label.tolist(), batch.values.tolist()) == ([1, 2], [[0.5], [1.5]])
    assert [row.label for row in tc.unstack(batch)] == [1, 2]
    assert not nest.is_nested(rows[0])


def test_stack_pydantic_batches_extras_and_drops_cached_properties():
    rows = [Model(Label=1, weight=3), Model(Label=2, weight=4)]
    assert rows[0].total == 0.5
    batch = tc.stack(rows)
    assert (batch.weight.tolist(), batch.total.tolist()) == ([3, 4], [1.0])
    with pytest.raises(tc.StructureError, match="weight") as caught:
        tc.stack([rows[0], Model(Label=2)])
    assert caught.value.path == (1,)


def test_stack_pydantic_private_attributes_must_agree():
    class Measurement(pydantic.BaseModel):
        value: float
        _unit: str = "m"

    rows = [Measurement(value=1), Measurement(value=2)]
    assert tc.stack(rows)._unit == "m"
    rows[1]._unit = "s"
    with pytest.raises(tc.StructureError, match="_unit"):
        tc.stack(rows)


def test_stack_pydantic_root_model_batches_root():
    rows = [pydantic.RootModel[list[int]]([n, n]) for n in (1, 2)]
    assert tc.stack(rows).root.tolist() == [[1, 1], [2, 2]]


def test_batching_on_other_axis_drops_names_and_encodings(tokenizer):
    batch = tc.stack([TensorDict(x=torch.ones(2), batch_size=[2], names=["time"])] * 2, axis=1)
    assert (batch.batch_size, batch.names) == ((2, 2), [None, None])
    steps = tc.unstack(tokenizer(["a b", "b c"], return_tensors="np"), axis=1)
    assert [step.encodings for step in steps] == [None, None]


def test_unstack_removing_padding_drops_encodings(tokenizer):
    batch = tokenizer(["a b", "c"], padding=True, padding_side="left", return_tensors="np")
    rows = tc.unstack(batch, pad={"input_ids": tc.Pad(side="left", mask="attention_mask")})
    assert [(row["input_ids"].tolist(), row.encodings) for row in rows] == [
        ([1, 2], None),
        ([3], None),
    ]
