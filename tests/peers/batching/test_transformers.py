"""Batches equal those of the collators of transformers, and give a real model the same outputs."""

import doctest
from pathlib import Path

import pytest
import torch
import transformers

import tensorconv as tc

MODEL_NAME = "distilbert/distilgpt2"
TEXTS = [
    "Padding wastes work on short rows.",
    "Yes.",
    "Packing concatenates the rows of a batch, so that attention needs no padding at all.",
    "Zürich, naïve café: 東京.",
]
SUMMARIES = ["Wasteful.", "An answer in several more tokens.", "No padding.", "Cities."]


@pytest.fixture(scope="module")
def tokenizer():
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL_NAME, add_prefix_space=True)
    tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


@pytest.fixture(scope="module")
def model():
    return transformers.AutoModelForCausalLM.from_pretrained(MODEL_NAME).eval()


@pytest.fixture(params=[("right", None), ("left", None), ("right", 8), ("left", 8)], ids=str)
def padding(request, tokenizer, monkeypatch):
    """Return the keyword arguments for the collator, and the equivalent `pad`."""
    side, multiple = request.param
    monkeypatch.setattr(tokenizer, "padding_side", side)
    values = {"input_ids": tokenizer.pad_token_id, "attention_mask": 0, "labels": -100}
    pad = {key: tc.Pad(each, side=side, multiple_of=multiple or 1) for key, each in values.items()}
    return {"pad_to_multiple_of": multiple}, pad


@pytest.fixture(scope="module")
def flatten_batch():
    """Return the function of the manual's recipe for padding-free fine-tuning."""
    page = (Path(__file__).parents[3] / "docs" / "recipes.md").read_text("utf-8")
    examples = doctest.DocTestParser().get_examples(page)
    (source,) = [each.source for each in examples if each.source.startswith("def flatten_batch")]
    exec(source, namespace := {"tc": tc})
    return namespace["flatten_batch"]


def assert_matches_collator(collator, records, **options):
    """Assert that the records give the collator's batch, by row and by column."""
    columns = {key: [record[key] for record in records] for key in records[0]}
    batches = tc.stack(records, **options), tc.stack_columns(columns, **options)
    expected = dict(collator([dict(record) for record in records]))
    for batch in batches:
        torch.testing.assert_close(dict(batch), expected, rtol=0, atol=0)


def make_causal_records(tokenizer):
    return [{"input_ids": ids, "labels": ids} for ids in tokenizer(TEXTS)["input_ids"]]


def test_stack_with_pad_matches_padding_collator(tokenizer, padding):
    keywords, pad = padding
    del pad["labels"]
    collator = transformers.DataCollatorWithPadding(tokenizer, **keywords)
    assert_matches_collator(collator, [tokenizer(text) for text in TEXTS], pad=pad, to="torch")


def test_stack_with_pad_matches_seq2seq_collator(tokenizer, padding):
    keywords, pad = padding
    records = [tokenizer(a, text_target=b) for a, b in zip(TEXTS, SUMMARIES, strict=True)]
    collator = transformers.DataCollatorForSeq2Seq(tokenizer, **keywords)
    assert_matches_collator(collator, records, pad=pad, to="torch")


def test_stack_with_pad_matches_token_classification_collator(tokenizer, padding):
    keywords, pad = padding
    records = [tokenizer(text.split(), is_split_into_words=True) for text in TEXTS]
    for record in records:
        record["labels"] = [word_index % 3 for word_index in record.word_ids()]
    collator = transformers.DataCollatorForTokenClassification(tokenizer, **keywords)
    assert_matches_collator(collator, records, pad=pad, to="torch")


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize(("strategy", "name"), [("max_length", "length"), (True, "max_length")])
def test_stack_columns_with_truncation_matches_tokenizer(
    tokenizer, monkeypatch, side, strategy, name
):
    monkeypatch.setattr(tokenizer, "truncation_side", side)
    pad = tc.Pad(tokenizer.pad_token_id, truncate=side, mask="attention_mask", **{name: 12})
    columns = tokenizer(TEXTS, return_attention_mask=False)
    batch = tc.stack_columns(columns, pad=pad, dtype={"attention_mask": "int64"}, to="torch")
    expected = tokenizer(
        TEXTS, padding=strategy, truncation=True, max_length=12, return_tensors="pt"
    )
    torch.testing.assert_close(batch, dict(expected), rtol=0, atol=0)


def test_flatten_recipe_matches_flattening_collator(tokenizer, flatten_batch):
    records = make_causal_records(tokenizer)
    batch, offsets = flatten_batch(records)
    expected = transformers.DataCollatorWithFlattening()(records)
    torch.testing.assert_close(batch, dict(expected), rtol=0, atol=0)
    expected = transformers.DataCollatorWithFlattening(
        return_flash_attn_kwargs=True, return_seq_idx=True
    )(records)
    torch.testing.assert_close(offsets, expected["cu_seq_lens_q"], rtol=0, atol=0)
    pack = tc.Pack(segments="seq_idx")
    segments = tc.stack(records, pack=pack, dtype={"seq_idx": "int32"}, to="torch")["seq_idx"]
    torch.testing.assert_close(segments[None], expected["seq_idx"], rtol=0, atol=0)


# The model imports `kernels`, which has an extension type that Python 3.15 warns about.
@pytest.mark.filterwarnings("ignore:type .* has multiple Py_tp_repr:DeprecationWarning")
@torch.no_grad()
def test_model_on_padded_and_packed_batches_matches_single_rows(tokenizer, model, flatten_batch):
    records = make_causal_records(tokenizer)
    singles = [model(**tc.stack([record], to="torch")) for record in records]
    label_counts = torch.tensor([len(record["labels"]) - 1 for record in records])
    losses = torch.stack([each.loss for each in singles])
    expected_loss = (losses * label_counts).sum() / label_counts.sum()
    expected_logits = torch.cat([each.logits[0] for each in singles])

    pad = {"input_ids": tc.Pad(tokenizer.pad_token_id, mask="attention_mask"), "labels": -100}
    batch = tc.stack(records, pad=pad, dtype="int64", to="torch")
    padded = model(**batch)
    packed = model(**flatten_batch(records)[0], use_cache=False)
    for loss, logits in [
        (padded.loss, padded.logits[batch["attention_mask"].bool()]),
        (packed.loss, packed.logits[0]),
    ]:
        torch.testing.assert_close(loss, expected_loss, rtol=1e-4, atol=1e-4)
        torch.testing.assert_close(logits, expected_logits, rtol=1e-3, atol=1e-2)
