"""Models that generate nothing, against plain transformers."""

import json
from itertools import combinations

import pytest
import torch
import transformers
from support import tiny
from support.commands import group, quantize
from support.families import TEXT

TEXTS = [f"Text {number}: {'abcdefg'[number % 7] * (3 + 5 * number)}" for number in range(9)]


def pair(tmp_path, class_name, **settings):
    """An original whose outputs depend on the text, and its int4."""
    model_class, source = getattr(transformers, class_name), tmp_path / "source"
    tiny.make(model_class, TEXT | {"initializer_range": 0.1} | settings).save_pretrained(source)
    tiny.save_tokenizer(source)
    return source, quantize(source, tmp_path / "int4", group("linear", "W4A16", group_size=32))


@torch.no_grad()
def outputs(folder, *texts):
    model, tokenizer = tiny.load(folder), transformers.AutoTokenizer.from_pretrained(folder)
    return [model(**tokenizer(*text, return_tensors="pt"))[0][0] for text in zip(*texts, strict=True)]


@pytest.mark.parametrize(
    ("mode", "pool"), [(None, lambda rows: rows.mean(0)), ("cls_token", lambda rows: rows[0])]
)
def test_an_embedder_is_compared_by_cosine(compare, tmp_path, jsonl, mode, pool):
    source, int4 = pair(tmp_path, "BertModel")
    for folder in (source, int4) if mode else ():
        (folder / "modules.json").write_text(
            '[{"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"}]'
        )
        (folder / "1_Pooling").mkdir()
        (folder / "1_Pooling/config.json").write_text(
            json.dumps({f"pooling_mode_{mode}": True, "pooling_mode_max_tokens": False})
        )
    found, itself = compare(int4, source, "--data", jsonl(TEXTS), against=source).json["candidates"]
    vectors = (torch.stack([pool(rows) for rows in outputs(folder, TEXTS)]) for folder in (source, int4))
    assert 1 - found["cosine"] == pytest.approx(1 - torch.cosine_similarity(*vectors).mean().item(), rel=0.01)
    assert found["kl"] is None and found["repairs"] and itself["cosine"] == 1


@pytest.mark.parametrize(
    "class_name",
    ["BertForSequenceClassification", "BertForTokenClassification", "LlamaForSequenceClassification"],
)
def test_a_classifier_is_compared_by_labels(compare, cli, tmp_path, jsonl, class_name):
    source, int4 = pair(tmp_path, class_name, num_labels=30)
    (found,) = compare(int4, "--data", jsonl(TEXTS), against=source).json["candidates"]
    before, after = (torch.vstack(outputs(folder, TEXTS)).log_softmax(-1) for folder in (source, int4))
    assert found["label_agreement"] == pytest.approx(
        (before.argmax(-1) == after.argmax(-1)).float().mean().item()
    )
    assert found["kl"] == pytest.approx((before.exp() * (before - after)).sum(-1).mean().item(), rel=0.01)
    assert found["passages"][0]["original_choice"].startswith("LABEL_")
    gated = cli("smoke", int4, "--max-kl", 1e-9, "--json")
    assert gated.code == 1 and gated.json["kl"] > 0 and gated.json["label_agreement"] > 0


def test_a_reranker_is_compared_by_order(compare, cli, tmp_path, jsonl):
    source, int4 = pair(tmp_path, "BertForSequenceClassification", num_labels=1)
    data = jsonl({"query": query, "documents": TEXTS} for query in TEXTS[:3])
    (found,) = compare(int4, "--data", data, against=source).json["candidates"]
    kept = []
    for query in TEXTS[:3]:
        before, after = (torch.cat(outputs(folder, [query] * len(TEXTS), TEXTS)) for folder in (source, int4))
        kept += [
            (before[a] > before[b]) == (after[a] > after[b]) for a, b in combinations(range(len(TEXTS)), 2)
        ]
    assert found["rank_agreement"] == pytest.approx(torch.tensor(kept).float().mean().item()) != 1
    assert "rank agreement" in cli("smoke", int4).out
    assert "Pairs out of order" in cli("compare", int4, "--tokens", 3000, "--report", tmp_path / "r.html").out
