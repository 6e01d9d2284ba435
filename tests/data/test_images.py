"""Images go through the processor into compare, the smoke test, calibration and fit."""

import base64
import io
import json
import re
import shutil

import pyarrow.parquet
import pytest
import torch
import transformers
from PIL import Image
from support import tiny, vision
from support.adapters import save_adapter
from support.commands import QUICK_FIT, digests, execute, group, make_plan, messages, plan, quantize
from support.predictions import open_reader

from mqtui import load_preset, open_checkpoint, resolve
from mqtui.data.documents import parse_document
from mqtui.data.files import Files
from mqtui.data.records import Record
from mqtui.engine.calibration.backward import observing_gradients
from mqtui.engine.model.architecture import load_tokenizer
from mqtui.engine.model.blocks import hidden_in
from mqtui.engine.model.processor import Processor
from mqtui.engine.model.runner import Runner
from mqtui.engine.model.tower import TowerRunner
from mqtui.errors import InputError
from mqtui.events import Progress


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {family: vision.save(family, tmp_path_factory.mktemp(family)) for family in vision.FAMILIES}


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    return vision.save_chats(tmp_path_factory.mktemp("chats"), 8)


def processor_of(folder):
    return Processor(checkpoint := open_checkpoint(folder), load_tokenizer(checkpoint))


def first_chat(path):
    return next(map(parse_document, Files(path))).content


def stock(folder):
    return transformers.AutoModelForImageTextToText.from_pretrained(folder).eval()


def int4(select, method):
    return group(select, "W4A16", group_size=32, method=method)


def on(chats):
    return {"calibration": {"data": str(chats), "samples": 8, "sequence_length": 64}}


def asking(*parts):
    question = {"type": "text", "text": "What is it?"}
    return [{"role": "user", "content": [*parts, question]}, {"role": "assistant", "content": "Leaf 0."}]


def test_every_spelling_gives_the_inputs_of_transformers_own_processor(models, chats, tmp_path):
    path, folder = chats.with_name("0.png"), models["Idefics3"]
    url = f"data:image/png;base64,{base64.b64encode(path.read_bytes()).decode()}"
    records = [
        asking({"type": "image_url", "image_url": {"url": url}}),
        asking({"type": "image", "image": "0.png"}),
        asking({"type": "image", "url": path.as_uri()}),
        {"messages": asking({"type": "image"}), "images": ["0.png"]},
        {"question": "What is it?", "answer": "Leaf 0.", "images": '["0.png"]'},
    ]
    table = [
        {"messages": asking({"type": "image"})[:1], "images": [{"bytes": path.read_bytes(), "path": "x.png"}]}
    ]
    table[0]["messages"].append({"role": "assistant", "content": [{"type": "text", "text": "Leaf 0."}]})
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(table), tmp_path / "a.parquet")
    found = [parse_document(Record("", lambda own=own: own, chats.parent)).content for own in records]
    turns = [{"role": "user", "content": [{"type": "image", "path": str(path)}, *asking()[0]["content"]]}]
    expected = transformers.AutoProcessor.from_pretrained(folder).apply_chat_template(
        [*turns, table[0]["messages"][1]], tokenize=True, return_dict=True, return_tensors="pt"
    )
    for chat in (*found, first_chat(chats), first_chat(tmp_path / "a.parquet")):
        inputs = processor_of(folder).inputs(chat)
        assert all(inputs[key].equal(expected[key]) for key in ("input_ids", "pixel_values"))


def test_an_adapters_template_and_image_settings_replace_its_bases(models, chats, tmp_path):
    base = models["Idefics3"]
    adapter = save_adapter(base, tmp_path / "lora", target_modules=r".*(vision|text).*\.(q_proj|fc1)")
    transformers.AutoTokenizer.from_pretrained(base).save_pretrained(adapter)
    (adapter / "chat_template.jinja").write_text("Tuned" + (base / "chat_template.jinja").read_text())
    settings = json.loads((base / "preprocessor_config.json").read_text()) | {"do_image_splitting": False}
    (adapter / "preprocessor_config.json").write_text(json.dumps(settings))
    processor, chat = processor_of(adapter), first_chat(chats)
    assert processor.text(chat).startswith("Tuned") and processor.inputs(chat)["pixel_values"].shape[1] == 1


def test_an_image_is_upright_and_on_white():
    (exif := Image.Exif())[0x0112] = 6
    Image.new("RGBA", (4, 2)).save(content := io.BytesIO(), "PNG", exif=exif)
    image = parse_document(Record.of("", {"image": content.getvalue()})).images[0].open()
    assert (image.size, image.getpixel((0, 0))) == ((2, 4), (255, 255, 255))


@pytest.mark.parametrize(
    ("image", "fault"),
    [
        ("absent.png", "absent.png, which is missing"),
        ("cut.png", "cut.png, which cannot be read"),
        ("bad.jsonl", "no known format"),
        ("data:image/png;base64,AAAA", "no known format"),
        ("https://example.invalid/a.png", "remote image"),
        (["0.png", "0.png"], "2 images for 1 placeholder"),
    ],
)
def test_a_bad_image_names_its_record_even_if_it_is_not_sampled(image, fault, models, chats, tmp_path, cli):
    folder = shutil.copytree(chats.parent, tmp_path / "data")
    (folder / "cut.png").write_bytes((folder / "0.png").read_bytes()[:200])
    record = {"messages": asking({"type": "image"}), "images": image}
    (folder / "bad.jsonl").write_text(f"{chats.read_text()}\n{json.dumps(record)}")
    source, data = models["Gemma3"], folder / "bad.jsonl"
    outcome = cli("compare", source, "--against", source, "--data", data, "--tokens", 2, "--json")
    assert outcome.code == 2 and "record 9 on line 9" in (message := outcome.json["problems"][0]["message"])
    assert fault in message
    with pytest.raises(InputError, match=f"record 9 on line 9 .*{fault}"):
        quantize(
            source, tmp_path / "out", int4("mlp", "imatrix"), calibration={"data": str(data), "samples": 1}
        )


def test_an_image_for_a_text_model_is_refused_by_the_plan(llama, chats, cli):
    outcome = cli("plan", "gptq", "--model", llama, "--set", f"calibration.data={chats.parent}", "--json")
    assert outcome.code == 2 and "record 1 on line 1 has an image, but" in outcome.out


@pytest.mark.parametrize("family", vision.FAMILIES)
@torch.no_grad()
def test_block_by_block_gives_what_transformers_gives(family, models, chats):
    row, reader = processor_of(models[family]).inputs(first_chat(chats)), open_reader(models[family])
    model, tower, runner = stock(models[family]), TowerRunner.for_steps(reader), Runner.for_steps(reader)
    last, blocks = [], next(stack for stack in tower.stacks if len(stack) == 3)
    model.get_submodule([*blocks][-1]).register_forward_hook(lambda *own: last.append(hidden_in(own[2])))
    expected = model(**row).logits[0]
    for own, batches, count in ((tower, [row], 3), (runner, list(tower.encoded([row])), 2)):
        own.load_stem()
        states = None
        for index in range(count):
            with own.loaded(index):
                states = own.step(index, batches, states).outputs()
        assert own is runner or torch.allclose(hidden_in(states[0][0]), last[0], atol=1e-4)
    with runner.loaded(2), runner.step(2, batches, states).logits(0, slice(None)) as found:
        assert torch.allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize(
    "family",
    [pytest.param(own, marks=() if own == "Qwen3VL" else pytest.mark.slow) for own in vision.FAMILIES],
)
def test_a_calibrated_tower_beats_a_rounded_one(family, models, chats, tmp_path, cli):
    source = models[family]
    rounded = quantize(source, tmp_path / "mse", int4("vision", "mse"))
    events = execute(make_plan(source, int4("vision", "guided"), **on(chats)), tmp_path / "solved")
    assert not [event for event in events if getattr(event, "severity", None) == "warning"]
    words = "--against", source, "--data", chats, "--max-new-tokens", 2, "--json"
    result = cli("compare", rounded, tmp_path / "solved", *words).json
    assert 0 < result["candidates"][1]["kl"] < 0.7 * result["candidates"][0]["kl"]
    assert result["prompts"] == ["[image]\nWhat is it?"]
    assert "calibrated on the images" in (tmp_path / "solved/README.md").read_text()


@torch.no_grad()
def test_compare_gives_the_kl_that_transformers_does(models, chats, tmp_path, cli):
    source, data = models["Qwen3VL"], vision.save_chats(tmp_path / "one", 1)
    output = quantize(source, tmp_path / "out", int4(["vision", "linear"], "guided"), **on(chats))
    row = processor_of(source).inputs(first_chat(data))
    expected, found = (stock(own)(**row).logits[0, -8:-1].log_softmax(-1) for own in (source, output))
    result = cli("compare", output, "--against", source, "--data", data, "--json").json
    kl = float((expected.exp() * (expected - found)).sum(-1).mean())
    assert result["tokens"] == len("Leaf 0.") and result["candidates"][0]["kl"] == pytest.approx(kl, rel=1e-2)


@pytest.mark.auto
def test_without_images_the_tower_gets_drawn_ones_and_the_text_keeps_its_bytes(models, tmp_path):
    source, size = models["Idefics3"], {"calibration": {"samples": 2, "sequence_length": 16}}
    text = tiny.tensors(quantize(source, tmp_path / "text", int4("linear", "gptq"), **size))
    both = quantize(
        source, tmp_path / "both", int4("linear", "gptq"), int4("vision", "auto"), smoke=True, **size
    )
    rounded = tiny.tensors(quantize(source, tmp_path / "mse", int4("vision", "mse")))
    for name, tensor in tiny.tensors(both).items():
        if name.endswith("weight_packed"):
            assert tensor.equal(text[name]) if name in text else not tensor.equal(rounded[name])
    card = (both / "README.md").read_text()
    assert "pictures that mqtui drew" in card and "KL divergence on a picture" in card
    assert "No image was tried" in (tmp_path / "text/README.md").read_text()


def test_the_cards_snippet_loads_a_quantized_tower_so_that_it_answers_first_about_a_picture(
    models, chats, tmp_path
):
    output = quantize(models["Idefics3"], tmp_path / "out", int4("vision", "mse"))
    snippet = (output / "README.md").read_text().partition("```python\n")[2].partition("\nprint(")[0]
    exec(re.sub(r'(?<=-to-text", )"[^"]+"', repr(str(output)), snippet), found := {})
    turns = asking({"type": "image", "path": str(chats.with_name("0.png"))})[:1]
    (result,) = found["model"](text=turns, max_new_tokens=2)
    assert result["generated_text"][-1]["role"] == "assistant"


def test_a_static_scale_in_the_tower_takes_real_images(models, chats, tmp_path):
    source, static = models["Qwen2_5_VL"], group("vision", "FP8")
    assert "takes real images" in messages(plan(source, static), "error")
    scales = tiny.tensors(quantize(source, tmp_path / "out", static, **on(chats)))
    assert sum(name.endswith("input_scale") for name in scales) == 3 * 5 + 2


def test_a_job_that_is_stopped_in_the_tower_or_after_it_gives_the_same_bytes(models, chats, tmp_path):
    planned = make_plan(models["Qwen3VL"], int4(["vision", "linear"], "gptq"), **on(chats))
    execute(planned, tmp_path / "whole")
    for label, done in (("Calibrating the vision tower", 4), ("Calibrating", 1)):

        def stop(event, at=(label, done)):
            if isinstance(event, Progress) and (event.label, event.done) == at:
                raise KeyboardInterrupt

        with pytest.raises(KeyboardInterrupt):
            execute(planned, tmp_path / "broken", stop)
    execute(planned, tmp_path / "broken")
    assert (
        digests(tmp_path / "broken")["model.safetensors"] == digests(tmp_path / "whole")["model.safetensors"]
    )


def test_the_smoke_test_fails_a_broken_tower_that_text_would_pass(models, tmp_path, cli):
    source = models["Llava"]
    weights = tiny.tensors(broken := shutil.copytree(source, tmp_path / "broken"))
    weights["multi_modal_projector.linear_2.weight"] *= -10
    weights["language_model.lm_head.weight"] *= 4
    tiny.save_file(weights, broken / "model.safetensors", {"format": "pt"})
    weights["multi_modal_projector.linear_2.weight"] /= -10
    tiny.save_file(
        weights,
        (whole := shutil.copytree(source, tmp_path / "whole")) / "model.safetensors",
        {"format": "pt"},
    )
    outcome = cli("smoke", broken, "--against", whole, "--max-new-tokens", 2, "--json")
    assert outcome.code == 1 and "KL on a picture" in outcome.err and outcome.json["kl"] == 0
    assert "red circle" in outcome.json["generations"][-1]["prompt"]


def test_fit_spends_bits_in_the_tower_only_if_the_data_has_images(models, chats, cli, tmp_path):
    source, flags = models["Qwen3VL"], (*QUICK_FIT, "--runtimes", "transformers", "--force", "--json")
    size = int(0.7 * (source / "model.safetensors").stat().st_size)
    words = "fit", source, "--size", size, "--save", tmp_path / "fit.toml", *flags
    assert cli(*words).code == 2  # the language model is too small a part to save that much
    outcome = cli(*words, "--calibration-data", chats)
    assert outcome.code == 0, outcome.err
    planned = resolve(open_checkpoint(source), load_preset(tmp_path / "fit.toml"))
    assert planned.size_bytes <= size and any(
        own.scheme for own in planned.entries if own.module.role == "vision"
    )


def test_the_towers_gradients_are_those_of_the_whole_model(models, chats):
    row, reader = processor_of(models["Llava"]).inputs(first_chat(chats)), open_reader(models["Llava"])
    model, tower, runner = stock(models["Llava"]), TowerRunner.for_steps(reader), Runner.for_steps(reader)
    name, entering, found = "model.vision_tower.encoder.layers.0.mlp.fc1", [], []
    model.get_decoder().layers[0].register_forward_pre_hook(lambda _, args: entering.append(args[0]))
    model(**row)
    entering[0].backward(gradient := torch.randn_like(entering[0]))
    runner.load_stem()
    observers = {tower.model.get_submodule(name): lambda x, at_output: found.append(at_output.T @ x)}
    with observing_gradients(observers, tower.model):
        tower.backward(runner, row, gradient)
    assert len(found) == 1 and tiny.relative_error(found[0], model.get_submodule(name).weight.grad) < 1e-4
