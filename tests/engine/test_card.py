import shutil

import pytest
from huggingface_hub import ModelCard
from support.commands import group, plan, quantize

import mqtui
from mqtui.verification.ownership import foreign_files

INT4 = group("mlp", "W4A16")
THEIRS = "---\nlicense: other\nlicense_name: tiny-1\nlanguage:\n- no\nbase_model: org/older\n---\n# Theirs\n"


@pytest.fixture
def source(llama, tmp_path):
    folder = shutil.copytree(llama, tmp_path / "hub" / "models--org--tiny" / "snapshots" / ("a" * 40))
    (folder / "README.md").write_text(THEIRS)
    return folder


def card_of(output):
    return ModelCard((output / "README.md").read_text())


@pytest.mark.parametrize("saved", [THEIRS, "\ufeff" + THEIRS.replace("\n", "\r\n")], ids=["plain", "windows"])
def test_the_card_names_the_base_and_its_licence_and_keeps_its_card(saved, source, tmp_path):
    (source / "README.md").write_bytes(saved.encode())
    output = quantize(source, tmp_path / "out", INT4, group("attention", "W8A16", layers="1"))
    card = card_of(output)
    assert card.data.to_dict() == {
        "base_model": "org/tiny",
        "base_model_relation": "quantized",
        "license": "other",
        "license_name": "tiny-1",
        "language": ["no"],
        "library_name": "transformers",
        "tags": ["mqtui", "compressed-tensors", "int4", "int8"],
    }
    rows = [
        line.split(" | ")[:3] for line in card.text.splitlines() if line.startswith(("| attention", "| mlp"))
    ]
    assert rows == [["| attention", "0", "4"], ["| attention", "1", "4"], ["| mlp", "0-1", "6"]]
    assert "Not measured" in card.text and str(tmp_path) not in card.content
    assert (output / "README.source.md").read_bytes() == saved.encode()


def test_the_card_says_how_it_was_made_and_what_runs_it(llama, tmp_path):
    groups = group("mlp", "W4A16", method="imatrix", signed_scales=True), group("attention", "W8A16")
    calibration = {"data": "builtin", "samples": 3, "sequence_length": 16}
    text = card_of(quantize(llama, tmp_path / "out", *groups, calibration=calibration)).text
    assert "| imatrix, signed scales |" in text and text.count("signed scales") == 1
    assert "3 sequences of 16 tokens" in text
    vllm = plan(llama, *groups).verdicts["vllm"]
    assert f"| {vllm.text} | {vllm.min_version} |" in text
    assert 'pipeline("text-generation", "THIS_MODEL")' in text and "grows to" in text


@pytest.mark.parametrize(
    "broken", ["---\nlicense: [\n---\n", "---\n- a list\n---\n", "---\nlicense: {a: b}\n---\n"]
)
def test_a_broken_source_card_stops_nothing(broken, source, tmp_path):
    (source / "README.md").write_text(broken)
    assert card_of(quantize(source, tmp_path / "out", INT4)).data.license is None


def test_a_name_stays_text(llama, tmp_path):
    source = shutil.copytree(llama, tmp_path / "<img> [a](b)")
    card = card_of(quantize(source, tmp_path / "out", INT4))
    assert card.data.base_model is None and r"# \<img\> \[a\](b)" in card.text


def test_a_later_smoke_test_enters_the_card_unless_the_user_has_edited_it(source, tmp_path):
    job = plan(source, INT4, runtimes=[], smoke={"max_new_tokens": 2})
    output, edited = tmp_path / "out", tmp_path / "edited"
    mqtui.run(job, output, smoke=False)
    shutil.copytree(output, edited)
    (edited / "README.md").write_text("Mine")
    smoke = mqtui.run(job, output)["smoke"]
    assert (
        f"| {smoke['kl']:.3g}" in card_of(output).text
        and f"{smoke['tokens']:,} tokens" in card_of(output).text
    )
    assert not foreign_files(output, job.checkpoint.source)
    mqtui.run(job, edited)
    assert (edited / "README.md").read_text() == "Mine"


def test_the_cards_of_a_chain_are_all_kept_and_stay_ours_without_a_manifest(source, tmp_path):
    first = quantize(source, tmp_path / "first", INT4)
    second = quantize(first, tmp_path / "second", group("attention", "W8A16"))
    assert (second / "README.source.md").read_text() == (first / "README.md").read_text()
    assert (second / "README.source.source.md").read_text() == THEIRS
    assert card_of(second).data.license_name == "tiny-1"
    (second / "mqtui-manifest.json").write_text("damaged")
    assert not foreign_files(second, mqtui.open_checkpoint(first).source)
