"""llama.cpp gives the source's tokens from the keys that we write, and we give llama.cpp's from any keys."""

import json
import shutil

import pytest
import sentencepiece
import transformers
from support import adapters, tiny
from support.commands import quantize
from support.llama_cpp import needs_llama_cpp
from support.small_tokenizers import (
    ENDS,
    LLAMA3,
    PIPELINES,
    byte_level,
    legacy,
    llama2,
    sentencepiece_model,
    split,
    trained,
)
from support.vocabularies import AWKWARD, MARKS, llama_tokenize, write_vocabulary
from tokenizers import AddedToken, models, normalizers, processors
from tokenizers.pre_tokenizers import ByteLevel, Digits, Sequence, Whitespace

from mqtui.checkpoint.checkpoint import open_checkpoint
from mqtui.checkpoint.gguf.pre_tokenizers import BY_NAME, PRE_TOKENIZERS
from mqtui.checkpoint.gguf.special_tokens import end_tokens
from mqtui.checkpoint.gguf.vocabulary import Vocabulary, vocabulary
from mqtui.engine.evaluation.compatibility import require_same_tokens
from mqtui.engine.model.architecture import load_tokenizer
from mqtui.engine.model.gguf_tokenizer import gguf_tokenizer
from mqtui.errors import InputError

HEIGHT = 2048
CHAT = "<s>user\nHi <think> there</think></s>\n<|im_end|> x <s><s>\n"
TEMPLATE = "{{ bos_token }}{% for message in messages %}{{ message.content }}{{ eos_token }}{% endfor %}"


@pytest.fixture
def source(llama, tmp_path):
    """A folder with a model and no tokenizer."""
    return shutil.copytree(llama, tmp_path / "source", ignore=shutil.ignore_patterns("token*", "generation*"))


def save(core, folder, **settings):
    settings = {"bos_token": "<s>", "eos_token": "</s>"} | settings
    core.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def converted(folder, height=HEIGHT):
    return vocabulary(open_checkpoint(str(folder)), height)


def both_ways(found, tmp_path, text, name="model"):
    """llama.cpp's ids, which the tokenizer that we read back must give too."""
    ids, _ = llama_tokenize(write_vocabulary(tmp_path / "vocabulary.gguf", found, name), text)
    read = gguf_tokenizer(found.keys | {"general.name": found.model_name(name)}, name)
    assert read.encode(text) == ids
    return ids


def test_the_text_tells_all_rows_of_the_table_apart():
    text = f"{AWKWARD}{MARKS} unmerged"
    ids = {tuple(byte_level(row.name).encode(text, add_special_tokens=False).ids) for row in PRE_TOKENIZERS}
    assert len(ids) == len(PIPELINES)


@needs_llama_cpp
@pytest.mark.parametrize("name", PIPELINES)
def test_llama_cpp_gives_a_byte_level_tokenizers_ids(name, source, tmp_path):
    core = byte_level(name)
    found = converted(save(core, source))
    assert (found.keys["tokenizer.ggml.pre"], found.problems) == (name, ())
    text = f"{AWKWARD} unmerged{CHAT}"
    assert both_ways(found, tmp_path, text) == core.encode(text).ids
    is_exact = both_ways(found, tmp_path, MARKS) == core.encode(MARKS).ids
    assert is_exact == (name not in ("tekken", "gpt-4o"))
    read = gguf_tokenizer(found.keys, name)
    assert read.get_vocab() == core.get_vocab() and read.decode(core.encode(text).ids).endswith(text)


@needs_llama_cpp
@pytest.mark.parametrize("name", BY_NAME)
def test_every_name_that_we_read_means_to_us_what_it_means_to_llama_cpp(name, source, tmp_path):
    keys = converted(save(byte_level("gpt-2"), source)).keys | {"tokenizer.ggml.pre": name}
    del keys["tokenizer.ggml.add_bos_token"]
    keys["tokenizer.ggml.token_type"][keys["tokenizer.ggml.eos_token_id"]] = 1  # as Qwen has </s>
    keys["tokenizer.ggml.eos_token_id"] = keys["tokenizer.ggml.bos_token_id"]
    both_ways(Vocabulary(keys), tmp_path, f"{AWKWARD}{MARKS} unmerged{CHAT}")


@needs_llama_cpp
@pytest.mark.parametrize("prefix", [True, False])
def test_llama_cpp_gives_sentencepieces_own_ids(prefix, source, tmp_path):
    model = sentencepiece_model(prefix, () if prefix else ("▁▁", "▁▁▁", "\n", "\n\n", "<b>"))
    (source / "tokenizer.model").write_bytes(model)
    processor, found = sentencepiece.SentencePieceProcessor(model_proto=model), converted(source)
    assert both_ways(found, tmp_path, AWKWARD + MARKS) == processor.encode(AWKWARD + MARKS, add_bos=True)
    assert gguf_tokenizer(found.keys, "x").get_vocab() == {
        processor.id_to_piece(i): i for i in range(len(processor))
    }


@needs_llama_cpp
def test_llama_2(source, tmp_path):
    core, text = legacy(llama2(tmp_path)), f" {AWKWARD}{MARKS}{CHAT}"
    assert (
        both_ways(converted(save(core, source, chat_template=TEMPLATE)), tmp_path, text)
        == core.encode(text).ids
    )


@needs_llama_cpp
def test_mistral_keeps_the_tokens_of_its_chats_or_without_a_template_of_plain_text(source, tmp_path):
    core = llama2(tmp_path, legacy=False)
    assert both_ways(converted(save(core, source)), tmp_path, AWKWARD) == core.encode(AWKWARD).ids
    found = converted(save(core, source, chat_template=TEMPLATE))
    assert both_ways(found, tmp_path, CHAT + AWKWARD) == core.encode(CHAT + AWKWARD).ids


@needs_llama_cpp
def test_gemma_with_its_runs_of_spaces_and_an_image_token_beyond_the_embedding(source, tmp_path):
    model = json.loads(llama2(tmp_path).to_str())["model"]
    gemma = transformers.GemmaTokenizer(model["vocab"], list(map(tuple, model["merges"])), add_bos_token=True)
    core = gemma.backend_tokenizer
    core.add_tokens([AddedToken(text, normalized=False) for text in ("▁▁", "\n", "\n\n", "<b>")])
    height = core.get_vocab_size()
    core.add_special_tokens(["<image_soft_token>"])
    found = converted(save(core, source, bos_token="<bos>", eos_token="<eos>"), height)
    text = f"{AWKWARD}<eos> x\n<bos>{MARKS}"
    assert len(found.keys["tokenizer.ggml.tokens"]) == height and "▁▁" in model["vocab"]
    assert both_ways(found, tmp_path, text) == core.encode(text).ids


@needs_llama_cpp
@pytest.mark.parametrize("name", ["Phi-3-mini", "my-tune"])
def test_spaces_after_special_tokens_follow_the_tokenizer_and_not_the_models_name(name, source, tmp_path):
    core, text = legacy(llama2(tmp_path)), "<|user|>\n Hi</s> \nthere<|endoftext|> \nx"
    plain = converted(save(core, source))
    assert both_ways(plain, tmp_path, text, name) == core.encode(text).ids
    stripping = [AddedToken(own, rstrip=True, normalized=False, special=True) for own in ("</s>", "<|user|>")]
    core.add_special_tokens([*stripping, "<|endoftext|>"])
    phi3 = converted(save(core, source))
    assert both_ways(phi3, tmp_path, text, name) == core.encode(text).ids and not phi3.problems


def test_stripping_that_llama_cpp_cannot_do_is_noted(source):
    core = byte_level("dbrx")
    core.add_special_tokens([AddedToken("<|im_sep|>", lstrip=True, rstrip=True)])
    (problem,) = converted(save(core, source)).problems
    assert (problem.code, problem.severity) == (
        "spaces-beside-tokens",
        "note",
    ) and "<|im_sep|>" in problem.cause


@needs_llama_cpp
def test_llama_cpp_stops_at_every_end_token(source, tmp_path):
    core = byte_level("qwen2")
    ends = [core.token_to_id(token) for token in ENDS]
    (source / "generation_config.json").write_text(json.dumps({"eos_token_id": ends[:-1]}))
    found = converted(save(core, source))
    _, stops = llama_tokenize(write_vocabulary(tmp_path / "vocabulary.gguf", found), "a")
    assert stops == {core.token_to_id("</s>"), *ends[:-1]} == set(end_tokens(found.keys))
    (source / "generation_config.json").write_text(json.dumps({"eos_token_id": ends}))
    assert [problem.code for problem in converted(source).problems] == ["too-many-end-tokens"]


@needs_llama_cpp
def test_a_model_without_an_end_token_does_not_stop_at_an_ordinary_one(tmp_path):
    found = converted(tiny.save_narrow("llama", tmp_path / "narrow"), 256)
    ids, stops = llama_tokenize(write_vocabulary(tmp_path / "vocabulary.gguf", found), AWKWARD + "ÿ")
    assert [problem.code for problem in found.problems] == ["no-end-token"] and not stops & set(ids)
    assert (
        ids
        == tiny.byte_tokenizer().encode(AWKWARD + "ÿ")
        == gguf_tokenizer(found.keys, "x").encode(AWKWARD + "ÿ")
    )


@needs_llama_cpp
def test_a_vocabulary_and_merges_without_tokenizer_json(source, tmp_path):
    core = byte_level("qwen2")
    core.model.save(str(source))
    added = {token.content: index for index, token in core.get_added_tokens_decoder().items()}
    (source / "added_tokens.json").write_text(json.dumps(added))
    (source / "tokenizer_config.json").write_text(
        '{"tokenizer_class": "Qwen2Tokenizer", "eos_token": "</s>"}'
    )
    assert both_ways(converted(source), tmp_path, AWKWARD + CHAT) == core.encode(AWKWARD + CHAT).ids


def test_chat_templates_arrive_from_each_of_their_places(source):
    def templates():
        return gguf_tokenizer(converted(source).keys, "x").chat_template

    core = byte_level("qwen2")
    (save(core, source) / "chat_template.json").write_text('{"chat_template": "processor"}')
    assert templates() == "processor"
    save(core, source, chat_template=[{"name": "default", "template": "a"}, {"name": "rag", "template": "b"}])
    assert templates() == {"default": "a", "rag": "b"}
    (source / "chat_template.jinja").write_text("c", encoding="utf-8-sig")
    assert templates() == "c"
    (source / "additional_chat_templates").mkdir()
    (source / "additional_chat_templates/tool_use.jinja").write_text("d")
    assert templates() == {"default": "c", "tool_use": "d"}


def test_a_template_keeps_the_tokens_that_llama_cpp_does_not_give_it(source):
    save(byte_level("qwen2"), source, chat_template="\n" + TEMPLATE + "{{ stop_token }}", stop_token="<stop>")
    chat = [{"role": "user", "content": "Hi"}]
    assert (
        gguf_tokenizer(converted(source).keys, "x").apply_chat_template(chat, tokenize=False)
        == "\n<s>Hi</s><stop>"
    )


def test_a_chat_model_that_was_saved_adding_eos_does_not_end_its_prompts(source):
    core = byte_level("qwen2")
    eos = [("</s>", core.token_to_id("</s>"))]
    core.post_processor = processors.TemplateProcessing(single="$A </s>", special_tokens=eos)
    assert converted(save(core, source)).keys["tokenizer.ggml.add_eos_token"]
    assert not converted(save(core, source, chat_template=TEMPLATE)).keys["tokenizer.ggml.add_eos_token"]


def test_an_adapters_own_tokenizer_replaces_its_bases(source, tmp_path):
    (save(byte_level("qwen2"), source) / "chat_template.jinja").write_text("base")
    adapters.save_adapter(source, adapter := tmp_path / "adapter")
    save(byte_level("smollm"), adapter, chat_template="tuned", eos_token="<stop>")
    keys = vocabulary(open_checkpoint(str(source)).adapted(adapter), HEIGHT).keys
    read = gguf_tokenizer(keys, "x")
    assert (keys["tokenizer.ggml.pre"], read.chat_template, read.eos_token) == ("smollm", "tuned", "<stop>")


@pytest.mark.parametrize(
    ("stage", "value"),
    [
        ("pre_tokenizer", split(LLAMA3.replace("{1,3}", "{1,2}"))),
        ("pre_tokenizer", split(LLAMA3, "merged_with_next")),
        ("pre_tokenizer", ByteLevel(add_prefix_space=True)),
        ("pre_tokenizer", Sequence([Digits(individual_digits=False), ByteLevel(add_prefix_space=False)])),
        ("pre_tokenizer", Whitespace()),
        ("pre_tokenizer", None),
        ("normalizer", normalizers.NFKC()),
        ("post_processor", processors.RobertaProcessing(("</s>", 2), ("<s>", 1))),
        ("model", models.BPE(*trained(), ignore_merges=True)),
        ("model", models.Unigram([("a", 0.0)])),
    ],
)
def test_any_other_pipeline_is_refused(stage, value, source):
    core = byte_level("qwen2")
    setattr(core, stage, value)
    found = converted(save(core, source))
    assert not found.keys and [(own.severity, own.code) for own in found.problems] == [
        ("error", "unknown-tokenizer")
    ]


def test_ignore_merges_is_no_obstacle_where_it_changes_nothing(source):
    core = byte_level("gpt-4o")
    core.model = models.BPE({"a": 0, "b": 1, "ab": 2}, [("a", "b")], ignore_merges=True)
    assert converted(save(core, source)).keys["tokenizer.ggml.pre"] == "gpt-4o"


@pytest.mark.parametrize("settings", [{"model_type": "unigram"}, {"normalization_rule_name": "nfkc"}])
def test_a_sentencepiece_model_that_llama_cpp_would_run_otherwise_is_refused(settings, source):
    (source / "tokenizer.model").write_bytes(sentencepiece_model(**settings))
    assert [problem.code for problem in converted(source).problems] == ["unknown-tokenizer"]


@pytest.mark.parametrize(
    ("file", "content", "code"),
    [
        ("tokenizer.json", None, "no-tokenizer"),
        ("tokenizer.json", b"version https://git-lfs", "tokenizer-unusable"),
        ("tokenizer.json", b'{"model": {"vocab": {"a": "b"}}}', "tokenizer-unusable"),
        ("tokenizer_config.json", b'{"added_tokens_decoder": [1]}', "tokenizer-unusable"),
        ("tokenizer_config.json", b"{", "json-unusable"),
        ("chat_template.jinja", b"\xff", "tokenizer-unusable"),
    ],
)
def test_a_missing_or_damaged_file_is_a_problem(file, content, code, source):
    path = save(byte_level("qwen2"), source) / file
    path.write_bytes(content) if content else path.unlink()
    assert [problem.code for problem in converted(source).problems] == [code]


def test_a_tokenizer_larger_than_the_embedding_is_refused(source):
    assert [own.code for own in converted(save(byte_level("qwen2"), source), 300).problems] == [
        "tokenizer-too-large"
    ]


@pytest.mark.parametrize(
    ("change", "code"),
    [
        ({"pre": "falcon"}, "unknown-tokenizer"),
        ({"model": "t5"}, "unknown-tokenizer"),
        ({"merges": 3}, "tokenizer-unusable"),
    ],
)
def test_reading_a_tokenizer_that_we_cannot_run_is_a_clear_error(change, code, llama):
    keys = converted(llama).keys | {f"tokenizer.ggml.{key}": value for key, value in change.items()}
    with pytest.raises(InputError) as caught:
        gguf_tokenizer(keys, "x.gguf")
    assert caught.value.code == code


def test_a_written_file_can_be_compared_with_its_source_despite_the_first_space_and_an_extra_token(tmp_path):
    core = llama2(tmp_path, legacy=False)
    folder = tiny.save("llama", tmp_path / "source", vocab_size=core.get_vocab_size())
    core.add_special_tokens(["<image_soft_token>"])
    save(core, folder, chat_template=TEMPLATE)
    quantize(folder, tmp_path / "out", container="gguf")
    original, written = open_checkpoint(str(folder)), open_checkpoint(str(tmp_path / "out"))
    require_same_tokens(original, load_tokenizer(original), written, False, pytest.fail)
    chat = [{"role": "user", "content": AWKWARD}] * 2
    first, second = (
        load_tokenizer(own).apply_chat_template(chat)["input_ids"] for own in (original, written)
    )
    assert first == second


def test_a_comparison_gives_both_models_the_same_tokens_where_transformers_splits_otherwise(tmp_path, cli):
    """transformers' GPT2Tokenizer ignores the splitting of digits in SmolLM's tokenizer.json."""
    core = byte_level("smollm")
    folder = tiny.save("llama", tmp_path / "source", vocab_size=core.get_vocab_size())
    save(core, folder, tokenizer_class="GPT2Tokenizer", unk_token="<|endoftext|>")
    output = quantize(folder, tmp_path / "out", container="gguf")
    first, second = (load_tokenizer(open_checkpoint(str(own))).encode(AWKWARD) for own in (folder, output))
    assert first != second == core.encode(AWKWARD).ids
    (text := tmp_path / "text.txt").write_text(AWKWARD)
    quickly = "--device=cpu", "--backend=reference", "--max-new-tokens=1", "--json"
    (candidate,) = cli("compare", output, "--data", text, *quickly).json["candidates"]
    assert candidate["kl"] < 1e-4
