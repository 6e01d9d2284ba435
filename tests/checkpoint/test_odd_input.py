"""Whatever a preset, config, index or header holds, the answer is a result or an `InputError`."""

import copy
import json
import random
from contextlib import suppress
from functools import partial

import pytest
import tomli_w
from support import foreign, tiny
from support.commands import group, messages, plan, quantize
from support.fuzzing import ROUNDS

import mqtui
from mqtui.checkpoint.headers import build_header
from mqtui.errors import InputError
from mqtui.plan.reports import plan_json
from mqtui.preset.files import build_preset, parse_preset, preset_text

ODD_VALUES = [
    *(None, True, False, 0, -1, 1, 3, 7, 2**31, 10**30, 0.5, float("inf"), float("nan")),
    *("", "x", "1", "re:(", "a\nb", "group", "block", "float", "Linear", "F8_E4M3", "I32", "U8", "BOOL"),
    *([], [0], [1, 1], [0, 0], [[]], ["x"], [None], {}, {"x": 1}, {"x": {}}),
]
PRESET = {
    "version": 2,
    "exclude": ["lm_head"],
    "runtimes": ["vllm"],
    "kv_cache": "fp8",
    "group": [
        {
            "name": "a",
            "select": ["mlp"],
            "scheme": "W4A16",
            "group_size": 32,
            "method": "awq",
            "layers": "0-1",
        },
        {
            "select": ["*.o_proj"],
            "format": "fp8",
            "activation_bits": 8,
            "strategy": "block",
            "n_candidates": 2,
        },
    ],
    "calibration": {"data": "self", "samples": 2, "sequence_length": 8, "seed": 0},
    "smoke": {"prompts": ["a"], "max_kl": 2.0},
}
SOURCES = {
    "compressed-tensors": (
        partial(foreign.compressed, bits=4, symmetric=False),
        foreign.compressed_config(4, False),
    ),
    "GPTQ": (
        foreign.gptq,
        foreign.GPTQ | {"meta": {"quantizer": ["gptqmodel:2.0"]}, "dynamic": {"x": {"bits": 8}}},
    ),
    "FP8": (foreign.fp8_blocks, foreign.FP8),
    "ModelOpt": (
        foreign.nvfp4,
        {"quant_method": "modelopt", "quantized_layers": {"lm_head": {"quant_algo": "FP8"}}},
    ),
    "bitsandbytes": (partial(foreign.bitsandbytes_4, nested=True), {"quant_method": "bitsandbytes"}),
}


def places(value):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


def mutated(document, chance, values=ODD_VALUES):
    document = copy.deepcopy(document)
    for _ in range(chance.randint(1, 3)):
        for parent, key in chance.sample(found := list(places(document)), min(1, len(found))):
            if chance.random() < 0.25:
                del parent[key]
            else:
                parent[key] = copy.deepcopy(chance.choice(values))
    return document


def look_at(source, preset):
    """All that is done before a job starts."""
    with suppress(InputError):
        checkpoint = mqtui.open_checkpoint(source)
        mqtui.verify(checkpoint)
        planned = mqtui.resolve(checkpoint, preset)
        json.dumps(plan_json(planned, planned.problems))


@pytest.fixture(scope="module", params=SOURCES)
def source(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("odd")
    dense = tiny.save("llama", folder / "dense", num_hidden_layers=1)
    return foreign.save(dense, folder / "source", *SOURCES[request.param])[0]


def test_mutated_presets(llama):
    chance, checkpoint = random.Random(0), mqtui.open_checkpoint(llama)
    values = [value for value in ODD_VALUES if value not in (None, [None])]
    for _ in range(4 * ROUNDS):
        text = tomli_w.dumps(mutated(PRESET, chance, values))
        if chance.random() < 0.3:
            cut = chance.randrange(len(text))
            text = text[:cut] + chance.choice("\"'[]{}=.,#\\\n\0\xa0") + text[cut + 1 :]
        with suppress(InputError):
            preset = parse_preset(text)
            assert parse_preset(preset_text(preset)) == preset
            mqtui.resolve(checkpoint, preset)


def test_mutated_configs(source, tmp_path):
    chance, config = random.Random(1), tiny.config(source)
    (tmp_path / "model.safetensors").symlink_to(source / "model.safetensors")
    for _ in range(ROUNDS):
        description = {"quantization_config": mutated(config["quantization_config"], chance)}
        changed = config | description if chance.random() < 0.5 else mutated(config, chance)
        (tmp_path / "config.json").write_text(json.dumps(changed))
        look_at(tmp_path, build_preset(PRESET))


def test_mutated_indexes(llama, tmp_path):
    chance = random.Random(2)
    files = dict.fromkeys(list(tiny.tensors(tiny.rewrite(llama, tmp_path)))[:3], "model.safetensors")
    for _ in range(ROUNDS):
        index = mutated({"metadata": {"total_size": 1}, "weight_map": files}, chance)
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
        look_at(tmp_path, build_preset(PRESET))


def write_hollow(path, tensors):
    header = build_header(tensors)
    with path.open("wb") as stream:
        stream.write(header)
        stream.truncate(
            len(header) + max(entry["data_offsets"][1] for entry in list(json.loads(header[8:]).values())[1:])
        )


def test_sound_headers_of_mutated_tensors(source, tmp_path):
    chance = random.Random(3)
    stored = {
        name: (tensor.dtype, tensor.shape) for name, tensor in mqtui.open_checkpoint(source).tensors.items()
    }
    (tmp_path / "config.json").symlink_to(source / "config.json")
    for _ in range(ROUNDS):
        tensors = dict(stored)
        for name in chance.sample(sorted(stored), 3):
            dtype, shape = tensors.pop(name)
            shapes = [
                shape,
                shape[::-1],
                shape[1:],
                (*shape, 2),
                (0, *shape[1:]),
                (*shape[:-1], 0),
                (),
                (1,),
                (3, 5),
            ]
            if chance.random() < 0.8:
                renamed = chance.choice([name, name, name, name.rpartition(".")[0], f"{name}.0"])
                tensors[renamed] = (
                    chance.choice([dtype, dtype, "U8", "I32", "F32", "F8_E5M2"]),
                    chance.choice(shapes),
                )
        write_hollow(tmp_path / "model.safetensors", [(name, *spec) for name, spec in tensors.items()])
        look_at(tmp_path, build_preset(PRESET))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (".".join("a" * 2000) + " = 1", "too deeply"),
        ("x = {" + ".".join("a" * 500_000) + " = 1}", "too deeply"),
        ("exclude = " + "[" * 5000 + "]" * 5000, "too deeply"),
        ("version = " + "9" * 5000, "digits"),
        ("version = 0x" + "9" * 5000, "digits"),
        ("[calibration]\nsamples = 1_000_000_000", "samples"),
        ("[calibration]\nsamples = 100_000\nsequence_length = 100_000", "limit of 1,000,000,000 tokens"),
        ("version\u200b = 1", "invisible character U\\+200B"),
    ],
    ids=range(8),
)
def test_a_preset_past_a_limit_is_refused(text, cause):
    with pytest.raises(InputError, match=cause):
        parse_preset(text)


def test_no_break_spaces_are_spaces_in_a_pasted_preset_and_stay_in_the_text_of_a_sound_one():
    pasted = parse_preset('model\xa0=\xa0"my\xa0model"  # it\'s\n\xa0output = "a"')
    assert (pasted.model, pasted.output) == ("my model", "a")
    assert parse_preset('model = "my\xa0model"').model == "my\xa0model"


@pytest.mark.parametrize("depth", [33, 900, 100_000])
def test_a_config_nested_past_the_limit_is_refused(llama, tmp_path, depth):
    (tiny.rewrite(llama, tmp_path) / "config.json").write_text('{"a": ' + "[" * depth + "]" * depth + "}")
    with pytest.raises(InputError, match="limit of 32 levels"):
        mqtui.open_checkpoint(tmp_path)


def test_a_name_past_the_limit_is_refused(tmp_path):
    write_hollow(tmp_path / "model.safetensors", [(f"layers.{'9' * 5000}.weight", "BF16", (2, 2))])
    assert "limit of 1,000 characters" in messages(mqtui.verify(mqtui.open_checkpoint(tmp_path)), "error")


def test_many_missing_shards_are_one_problem(llama, tmp_path):
    (tiny.rewrite(llama, tmp_path) / "model.safetensors").rename(
        tmp_path / "model-00001-of-99999.safetensors"
    )
    (problem,) = mqtui.open_checkpoint(tmp_path).file_problems
    assert "and 99,990 more are missing" in problem.message


def test_a_total_size_in_quotes_is_a_number(llama, tmp_path):
    tensors = tiny.tensors(tiny.rewrite(llama, tmp_path))
    metadata = {"total_size": str(sum(tensor.nbytes for tensor in tensors.values()))}
    index = {"metadata": metadata, "weight_map": dict.fromkeys(tensors, "model.safetensors")}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    assert not mqtui.open_checkpoint(tmp_path).file_problems


def test_a_name_starts_no_line_of_a_message(llama, tmp_path):
    weights = tiny.tensors(llama)
    weights["odd\nerror: x.weight"] = weights["lm_head.weight"].clone()
    planned = plan(tiny.rewrite(llama, tmp_path, weights), group("nothing", "W8A8", name="a\nerror: y"))
    assert not [problem for problem in planned.problems if "\n" in problem.message]


@pytest.mark.parametrize("dtype", ["F6_E2M3", "F6_E3M2", "F4"])
def test_tensors_of_less_than_a_byte_an_element_are_copied(tmp_path, dtype):
    shard = tmp_path / "model.safetensors"
    write_hollow(shard, [("layers.0.mlp.up_proj.weight", "BF16", (8, 32)), ("extra.table", dtype, (4, 8))])
    data = random.Random(0).randbytes(24 if "6" in dtype else 16)
    shard.write_bytes(shard.read_bytes()[: -len(data)] + data)
    output = quantize(shard, tmp_path / "out", group("mlp", "W8A8"))
    copied = mqtui.open_checkpoint(output).tensors["extra.table"]
    assert (copied.dtype, copied.shape) == (dtype, (4, 8))
    assert (output / copied.file).read_bytes()[copied.offset :][: len(data)] == data
