"""Properties of `stack`, `stack_columns`, `concat` and `unstack` under any mix of options.

The oracle is `stack_with_loops`, which writes one element at a time and shares no code with them.
"""

import dataclasses
import math
import re

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from results import assert_same, capture_result

import tensorconv as tc
from tensorconv.adapters import ListArray

DTYPES = ["int64", "float64", "int32", "uint8", "float32", "float16", "bool"]
FORMS = ["list", "array", "strided", "mixed"]
MISSING = 1


@dataclasses.dataclass
class Field:
    """One key of the records, with its rows and its options.

    A row is `None`, an ndarray, or a list of 1-D ndarrays that may differ in length.
    """

    name: str
    rows: list
    rank: int
    dtype: str
    form: str
    option: object = None  # A Pad, a Pack, "keep" or None.
    target_dtype: str | None = None
    null_option: str | None = None  # "missing", or "optional" for absent keys.

    def get_value(self, index):
        row = self.rows[index]
        if row is None or type(row) is list:
            return row and [item.tolist() if self.form == "list" else item for item in row]
        if self.form == "list" or (self.form == "mixed" and index % 2):
            # An empty list cannot show the sizes of its inner axes.
            return row if row.ndim > 1 and not row.size else row.tolist()
        return np.repeat(row, 2, -1)[..., ::2] if self.form == "strided" and row.ndim else row


@dataclasses.dataclass
class Example:
    fields: list
    row_count: int
    axis: int
    float_dtype: str | None
    is_nested: bool

    def wrap_fields(self, value):
        return {"outer": value} if self.is_nested else value

    def get_records(self):
        return [
            self.wrap_fields(
                {
                    field.name: field.get_value(index)
                    for field in self.fields
                    if field.rows[index] is not None or field.null_option != "optional"
                }
            )
            for index in range(self.row_count)
        ]

    def get_options(self):
        entries = {name: {} for name in ("pad", "pack", "keep", "dtype", "missing", "optional")}
        for field in self.fields:
            if field.option == "keep":
                entries["keep"][field.name] = True
            elif field.option is not None:
                entries[type(field.option).__name__.lower()][field.name] = field.option
            if field.target_dtype:
                entries["dtype"][field.name] = field.target_dtype
            if field.null_option == "optional":
                entries["optional"][field.name] = True
            if field.null_option == "missing" or (field.null_option and field.option is None):
                entries["missing"][field.name] = MISSING
        options = {name: self.wrap_fields(entry) for name, entry in entries.items() if entry}
        return options | {"axis": self.axis, "float_dtype": self.float_dtype}


def make_values(shape, dtype, start):
    return ((np.arange(math.prod(shape)) + start) % 100).reshape(shape).astype(dtype)


def draw_pad(random, name, rank, axes, is_reversible):
    def draw_key(suffix):
        return f"{name}_{suffix}" if random.random() < 0.5 else None

    axis = tuple(axis - rank * random.randrange(2) for axis in axes)
    if len(axes) == 1 and random.random() < 0.8:
        (axis,) = axis
    sizes, multiples = {}, [random.choice([1, 1, 2, 3]) for _ in axes]
    truncate = False if is_reversible else random.choice([False, False, True, "left", "right"])
    if truncate or random.random() < 0.3:
        limits = [each * (random.randint(1, 3) if truncate else 4) for each in multiples]
        sizes[random.choice(["length", "max_length"])] = limits
    sizes["multiple_of"] = multiples
    mask, lengths = draw_key("mask"), draw_key("lengths")
    return tc.Pad(
        random.choice([0, 1]),
        axis=axis,
        side=random.choice(["left", "right"]),
        truncate=truncate,
        mask=f"{name}_mask" if is_reversible and not lengths else mask,
        lengths=lengths,
        **{key: each[0] if len(set(each)) == 1 else tuple(each) for key, each in sizes.items()},
    )


def draw_field(random, name, row_count, methods, is_reversible, template=None):
    """Return a field. With a `template`, it has that field's `Pad`, and shares its group."""
    method = "pad" if template else random.choice(methods)
    rank = template.rank if template else random.randint(method != "stack", 3)
    form, option, axes = random.choice(FORMS), None, []
    dtype = random.choice(DTYPES if form in ("array", "strided") else ["int64", "float64", "bool"])
    if template:
        keys = {key: f"{name}_{key}" for key in ("mask", "lengths")}
        template.option = dataclasses.replace(template.option, group=template.option.group or name)
        option = dataclasses.replace(template.option, **keys)
        axes = get_padded_axes(option, rank)
    elif method == "pad":
        axes = random.sample(range(rank), random.randint(1, rank))
        option = draw_pad(random, name, rank, axes, is_reversible)
    elif method == "pack":
        keys = random.sample(["offsets", "positions", "segments"], random.randint(0, 3))
        keys += ["offsets"] * is_reversible
        option, axes = tc.Pack(**{key: f"{name}_{key}" for key in keys}), [0]
    elif method == "keep":
        option, axes = "keep", range(rank)
    shape = [random.randint(1, 3) for _ in range(rank)]
    has_ragged_rows = method == "pad" and rank == len(axes) == 2 and random.random() < 0.4
    if has_ragged_rows and is_reversible:
        option = dataclasses.replace(option, mask=f"{name}_mask")
    rows, anchor = [], random.randrange(row_count)  # The anchor row is neither empty nor null.
    null_option = None if is_reversible else random.choice([None, None, "missing", "optional"])
    if method == "keep" and null_option == "missing":
        null_option = None
    for index in range(row_count):
        minimum = int(index == anchor or (len(axes) > 1 and is_reversible))
        sizes = [random.randint(minimum, 4) if i in axes else shape[i] for i in range(rank)]
        if null_option and index != anchor and random.random() < 0.4:
            rows.append(None)
        elif has_ragged_rows:
            widths = [random.randint(minimum, 4) for _ in range(sizes[0])]
            rows.append([make_values([n], dtype, 7 * index + i) for i, n in enumerate(widths)])
        else:
            rows.append(make_values(sizes, dtype, 7 * index + 2))
    target = None if method == "keep" else random.choice([None, None, "int16", "float32"])
    return Field(name, rows, rank, dtype, form, option, target, null_option)


@st.composite
def draw_example(draw, methods=("stack", "pad", "pad", "pack", "keep"), is_reversible=False):
    random = draw(st.randoms(use_true_random=True))
    row_count, fields = draw(st.integers(1, 5)), []
    for name in "abcd"[: draw(st.integers(1, 4))]:
        padded = [field for field in fields if type(field.option) is tc.Pad]
        template = random.choice(padded) if padded and random.random() < 0.25 else None
        fields.append(draw_field(random, name, row_count, methods, is_reversible, template))
    can_move = all(field.rank and type(field.option) is not tc.Pack for field in fields)
    axis = draw(st.sampled_from([0, 1, -1])) if can_move else 0
    float_dtype = draw(st.sampled_from([None, "float32"]))
    return Example(fields, row_count, axis, float_dtype, draw(st.booleans()))


def get_padded_axes(pad, rank):
    return [axis % rank for axis in np.atleast_1d(pad.axis).tolist()]


def get_argument(pad, name, position):
    value = getattr(pad, name)
    return value[position] if type(value) is tuple else value


def truncate_row(field, row):
    """Return `row` without the items that exceed the limits of the field's `Pad`."""
    pad = field.option
    if row is None:
        return []
    for position, axis in enumerate(get_padded_axes(pad, field.rank)):
        limit = get_argument(pad, "length", position) or get_argument(pad, "max_length", position)
        if limit:
            span = slice(-limit, None) if pad.truncate == "left" else slice(limit)
            if type(row) is list:
                row = [item[span] for item in row] if axis else row[span]
            else:
                row = row[(slice(None),) * axis + (span,)]
    return row


def measure_row(field, row):
    """Return the length of a truncated `row` on each padded axis."""
    shape = getattr(row, "shape", None) or (len(row), max(map(len, row), default=0), 0)
    return [shape[axis] for axis in get_padded_axes(field.option, field.rank)]


def pad_with_loops(field, group, dtype):
    pad, axes = field.option, get_padded_axes(field.option, field.rank)
    rows = [truncate_row(field, row) for row in field.rows]
    shape = list(next((row.shape for row in rows if type(row) is np.ndarray), (0, 0)))
    all_lengths = [
        measure_row(each, truncate_row(each, row)) for each in group for row in each.rows
    ]
    for position, axis in enumerate(axes):
        multiple = get_argument(pad, "multiple_of", position)
        longest = max(lengths[position] for lengths in all_lengths)
        rounded = math.ceil(longest / multiple) * multiple
        shape[axis] = get_argument(pad, "length", position) or rounded
    array = np.full((len(rows), *shape), pad.value, dtype)
    mask = np.zeros((len(rows), *[shape[axis] for axis in sorted(axes)]), bool)

    def write_value(value, index):
        if (axis := len(index) - 1) == field.rank:
            array[index] = value
            mask[index[0], *[index[each + 1] for each in sorted(axes)]] = True
            return
        start = shape[axis] - len(value) if pad.side == "left" and axis in axes else 0
        for position, item in enumerate(value):
            write_value(item, (*index, start + position))

    for index, row in enumerate(rows):
        write_value(row, (index,))
    lengths = np.array([measure_row(field, row) for row in rows], np.int64)
    return array, mask, lengths if type(pad.axis) is tuple else lengths[:, 0]


def pack_with_loops(field, dtype):
    items, offsets, positions, segments = [], [0], [], []
    for index, row in enumerate(field.rows):
        for position, item in enumerate(() if row is None else row):
            items.append(item)
            positions.append(position)
            segments.append(index)
        offsets.append(len(items))
    pack = field.option
    return np.array(items, dtype), {
        pack.offsets: np.array(offsets, np.int32),
        pack.positions: np.array(positions, np.int64),
        pack.segments: np.array(segments, np.int64),
    }


def stack_with_loops(example):
    batch = {}
    for field in example.fields:
        is_float = field.dtype.startswith("float")
        dtype = field.target_dtype or (is_float and example.float_dtype) or field.dtype
        if field.option == "keep":
            batch[field.name] = [field.get_value(index) for index in range(example.row_count)]
        elif type(field.option) is tc.Pack:
            batch[field.name], derived = pack_with_loops(field, dtype)
            batch |= derived
        elif type(pad := field.option) is tc.Pad:
            group = [
                each
                for each in example.fields
                if each is field or (pad.group and getattr(each.option, "group", 0) == pad.group)
            ]
            array, mask, batch[pad.lengths] = pad_with_loops(field, group, dtype)
            batch[field.name] = np.moveaxis(array, 0, example.axis)
            batch[pad.mask] = np.moveaxis(mask, 0, example.axis)
        else:
            shape = next(row.shape for row in field.rows if row is not None)
            rows = [np.full(shape, MISSING) if row is None else row for row in field.rows]
            batch[field.name] = np.stack(rows, example.axis).astype(dtype)
    batch.pop(None, None)
    return example.wrap_fields(batch)


def sort_keys(value):
    if type(value) is not dict:
        return value
    return {key: sort_keys(value[key]) for key in sorted(value)}


def assert_same_batch(actual, expected):
    assert_same(sort_keys(actual), sort_keys(expected))


def make_typed_column(field):
    """Return the rows of `field` as the offsets and values that an Arrow list column has."""
    null_mask = np.array([row is None for row in field.rows])
    rows = [row for row in field.rows if row is not None]
    offsets = np.cumsum([0, *[0 if row is None else len(row) for row in field.rows]])
    items = [item for row in rows for item in row]
    if len({item.shape for item in items}) > 1:
        values = make_typed_column(dataclasses.replace(field, rows=items))
    else:
        values = np.array(items, field.dtype)
    return ListArray(offsets, values, null_mask if null_mask.any() else None)


@given(draw_example())
def test_stack_with_any_options_equals_loops(example):
    batch = tc.stack(example.get_records(), **example.get_options())
    assert_same_batch(batch, stack_with_loops(example))
    for field in example.fields:
        array = (batch["outer"] if example.is_nested else batch)[field.name]
        assert field.option == "keep" or (array.flags.c_contiguous and array.flags.writeable)


@given(draw_example(methods=("stack", "pad", "pad", "pack")))
def test_stack_with_out_for_every_array_equals_loops(example):
    expected = stack_with_loops(example)
    out = tc.nest.map_structure(lambda array: np.full(array.shape, 77, array.dtype), expected)
    batch = tc.stack(example.get_records(), out=out, **example.get_options())
    assert_same_batch(out, expected)
    assert all(tc.nest.flatten(tc.nest.map_structure(lambda a, b: a is b, batch, out)))


@given(draw_example(methods=("stack", "pad", "keep")), st.data())
def test_stack_with_permuted_records_permutes_rows(example, data):
    order = data.draw(st.permutations(range(example.row_count)))
    records, options = example.get_records(), example.get_options()
    expected = tc.stack(records, **options)
    fields = expected["outer"] if example.is_nested else expected
    for key, value in fields.items():
        if type(value) is list:
            fields[key] = [value[index] for index in order]
        else:
            fields[key] = value.take(order, 0 if key.endswith("lengths") else example.axis)
    assert_same_batch(tc.stack([records[index] for index in order], **options), expected)


@given(draw_example(methods=("pack",), is_reversible=True), st.data())
def test_stack_with_permuted_records_permutes_packed_rows(example, data):
    order = data.draw(st.permutations(range(example.row_count)))
    records, options = example.get_records(), example.get_options()
    rows = tc.unstack(tc.stack(records, **options), pack=options["pack"])
    permuted = tc.stack([records[index] for index in order], **options)
    assert_same(tc.unstack(permuted, pack=options["pack"]), [rows[index] for index in order])


@given(draw_example(), st.booleans())
def test_stack_columns_with_any_options_equals_loops(example, is_typed):
    columns = {}
    for field in example.fields:
        columns[field.name] = [field.get_value(index) for index in range(example.row_count)]
        if not is_typed or field.option == "keep":
            continue
        if field.option is None and all(row is not None for row in field.rows):
            columns[field.name] = np.stack(field.rows)
        elif field.rank and all(np.size(row) for row in field.rows if type(row) is np.ndarray):
            columns[field.name] = make_typed_column(field)
    expected = stack_with_loops(example)
    assert_same_batch(
        tc.stack_columns(example.wrap_fields(columns), **example.get_options()), expected
    )


@given(draw_example(is_reversible=True))
def test_unstack_with_options_of_stack_restores_records(example):
    options = example.get_options()
    batch = tc.stack(example.get_records(), **options)
    fields = batch["outer"] if example.is_nested else batch
    names = "axis", "pad", "pack", "keep"
    records = tc.unstack(batch, **{name: options.get(name) for name in names})
    assert len(records) == example.row_count
    for index, record in enumerate(records):
        record = record["outer"] if example.is_nested else record
        assert list(record) == [field.name for field in example.fields]
        for field in example.fields:
            actual, expected = record[field.name], field.rows[index]
            if field.option == "keep":
                assert actual is fields[field.name][index]
            elif type(expected) is list:
                assert [item.tolist() for item in actual] == [item.tolist() for item in expected]
            else:
                assert (actual.shape, actual.tolist()) == (expected.shape, expected.tolist())


@given(draw_example(methods=("stack", "pad"), is_reversible=True), st.integers(1, 2))
def test_concat_with_pad_equals_stack_of_all_records(example, split_index):
    assume(split_index < example.row_count)
    for field in example.fields:
        field.target_dtype = "float32"  # A part whose rows are all empty has no dtype of its own.
        # `concat` rejects a mask for axes of both signs, because their order is unknown.
        assume(not field.option or len(set(np.atleast_1d(field.option.axis) < 0)) == 1)
    records, options = example.get_records(), example.get_options()
    batches = [tc.stack(part, **options) for part in (records[:split_index], records[split_index:])]
    joined = tc.concat(batches, axis=example.axis, pad=options.get("pad"))
    assert_same_batch(joined, tc.stack(records, **options))


@given(draw_example(methods=("stack", "pad", "pack"), is_reversible=True), st.data())
def test_stack_with_one_inexact_element_raises_with_its_path(example, data):
    field = data.draw(st.sampled_from(example.fields))
    row = data.draw(st.integers(0, example.row_count - 1))
    assume(type(field.rows[row]) is np.ndarray and field.rows[row].size)
    index = tuple(data.draw(st.integers(0, size - 1)) for size in field.rows[row].shape)
    field.rows[row], field.target_dtype = field.rows[row].astype(np.int64), "uint8"
    field.rows[row][index] = 300
    records, options = example.get_records(), example.get_options()
    with pytest.raises(tc.ConversionError, match="300 does not fit uint8") as caught:
        tc.stack(records, **options)
    assert caught.value.path == (row, *["outer"] * example.is_nested, field.name, *index)
    columns = {
        each.name: [each.get_value(i) for i in range(example.row_count)] for each in example.fields
    }
    expected = capture_result(tc.stack, records, **options)
    assert capture_result(tc.stack_columns, example.wrap_fields(columns), **options) == expected


@given(draw_example(methods=("pad",), is_reversible=True))
def test_stack_of_ragged_rows_raises_with_pad_that_fixes_it(example):
    field = example.fields[0]
    assume(type(field.rows[0]) is np.ndarray or field.form == "list")
    records = [{"x": field.get_value(index)} for index in range(example.row_count)]
    result = capture_result(tc.stack, records)
    assume(result[0] == "raised")
    _, _, message, path = result
    assert path[1] == "x"
    assert "`pad`" in message
    suggestion = re.search(r"Pad\(axis=\(?([-\d, ]+)", message)
    axes = tuple(map(int, suggestion[1].split(","))) if suggestion else (0,)
    assert len(tc.stack(records, pad={"x": tc.Pad(axis=axes)})["x"]) == example.row_count


def make_records(*rows):
    return [{"x": row} for row in rows]


@pytest.mark.parametrize(
    ("records", "options", "path", "phrase"),
    [
        (make_records([1], [1, 2]), {}, (1, "x"), "`pad`"),
        (make_records(np.ones((2, 1)), np.ones((2, 3))), {}, (1, "x"), "Pad(axis=1)"),
        (make_records(np.ones((2, 1)), np.ones((1, 3))), {"pad": 0}, (1, "x"), "Pad(axis=(0, 1))"),
        (make_records([[1]], [[1], [2, 3]]), {"pad": {"x": 0}}, (1, "x", 1), "Pad(axis=(0, 1))"),
        (make_records([1], [1, 2, 3]), {"pad": tc.Pad(max_length=2)}, (1, "x"), "truncate"),
        (make_records([1], [1, 2, 3]), {"pad": tc.Pad(length=2)}, (1, "x"), "truncate"),
        (make_records([1], None), {"pad": {"x": 0}}, (1, "x"), "missing"),
        (make_records([1], None), {"pack": {"x": True}}, (1, "x"), "missing"),
        (make_records([1], [2, None]), {"pack": {"x": True}}, (1, "x", 1), "missing"),
        (make_records(1, None), {}, (1, "x"), "missing"),
        (make_records([[1, 2]], [[1]]), {"pack": {"x": True}}, (1, "x"), "axis"),
        (make_records([{"a": 1}], []), {}, (1, "x"), "`pad`"),
        (make_records([{"a": 1}], []), {}, (1, "x"), "`keep`"),
        (make_records({"a": 1}, {"b": 1}), {}, (1, "x"), "`optional`"),
        ([{"x": 1}, {}], {}, (1,), "`optional`"),
        ([{"x": 1}, {}], {"optional": {"x"}}, (1, "x"), "missing"),
    ],
)
def test_stack_with_bad_row_raises_with_row_path_and_option(records, options, path, phrase):
    with pytest.raises(tc.TensorconvError, match=re.escape(phrase)) as caught:
        tc.stack(records, **options)
    assert caught.value.path == path
    assert str(caught.value).startswith("records[1]")
