"""`run` and `plan` with a model in place of a preset, and that `plan` refuses whatever `run` would."""

import random
from pathlib import Path

import pytest
import transformers
from support import tiny, twins, zoo
from support.commands import group, quantize, write_preset
from support.families import NARROW
from support.fuzzing import ROUNDS
from support.serving_cases import card_with_room

from mqtui import load_preset
from mqtui.jobs.request import Request
from mqtui.verification.quality import KL

SPEECH = {"d_model": 64, "max_source_positions": 8, "num_key_value_heads": 4, "decoder_attention_heads": 4}


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def models(llama, tmp_path_factory):
    """One of each kind that calibration treats differently."""
    folder = tmp_path_factory.mktemp("kinds")
    found = {family: tiny.save(family, folder / family) for family in ("bert", "t5", "llava", "qwen3_moe")}
    for name, settings in {"WhisperForConditionalGeneration": SPEECH, "ViTModel": {"image_size": 32}}.items():
        tiny.make(getattr(transformers, name), NARROW | settings).save_pretrained(folder / name)
        tiny.save_tokenizer(folder / name)
        found[name] = folder / name
    found["unknown type"] = tiny.rewrite(llama, folder / "unknown", model_type="novel")
    own_code = {"model_type": "novel", "auto_map": {"AutoModelForCausalLM": "own.Model"}}
    found["own code"] = tiny.rewrite(llama, folder / "own", **own_code)
    found["no tokenizer"] = tiny.rewrite(llama, folder / "bare")
    for file in found["no tokenizer"].glob("tokenizer*"):
        file.unlink()
    return found | {"llama": llama}


def codes(outcome):
    return {problem["code"] for problem in outcome.json["problems"] if problem["severity"] == "error"}


@pytest.mark.auto
def test_a_model_alone_gets_int4_by_the_best_method_and_hears_the_time_first(cli, llama):
    outcome = cli("run", llama, "--no-smoke", "--set", "calibration.samples=4")
    (output,) = Path().glob("llama-*")
    assert outcome.code == 0 and load_preset(output / "mqtui.toml").groups[0].method == "guided"
    assert outcome.err.index("Method: guided, under a minute. Quicker") < outcome.err.index("Sampling")
    assert "bits per quantized weight" in outcome.out


def test_the_quicker_method_gets_an_output_of_its_own(cli, llama):
    assert (
        cli("run", llama, "--no-smoke").code == cli("run", llama, "--no-smoke", "--method", "RTN").code == 0
    )
    assert sorted(path.name for path in Path().glob("llama-*")) == ["llama-int4", "llama-int4-rtn"]
    assert cli("run", llama, "--no-smoke", "--json").json["status"] == "already done"


@pytest.mark.parametrize("limit", [("--gpu", "3090"), ("--size", "1GB")])
@pytest.mark.parametrize("command", ["plan", "run"])
def test_a_model_that_fits_as_it_is_starts_no_job(cli, llama, monkeypatch, command, limit):
    monkeypatch.delattr(Request, "run")
    outcome = cli(command, llama, *limit)
    assert outcome.code == 0 and "already fits" in outcome.out and f"int4 --model {llama}" in outcome.out
    assert cli(command, llama, *limit, "--json").json["status"] == "not needed"
    assert not list(Path().iterdir())


def test_a_model_of_four_bits_is_left_as_it_is(cli, llama):
    quantize(llama, Path("small"), group("linear", "W4A16"))
    assert "already quantized" in cli("run", "small").out and len(list(Path().iterdir())) == 1


def test_eight_bits_are_taken_without_measuring_where_they_fit(cli, tmp_path):
    planned = cli(
        "plan", twins.write_decoder(tmp_path / "8b", twins.LLAMA_8B), "--gpu", "4080", "--json"
    ).json
    assert planned["serve"]["fits"] and not planned["measures_first"]
    assert {module["format"] for module in planned["modules"] if module["scheme"]} == {"int8"}


def test_the_plan_before_a_tight_fit_is_not_the_smallest_possible(cli, tmp_path):
    planned = cli("plan", twins.write_decoder(tmp_path / "8b", twins.LLAMA_8B), "--size", "4.5GB", "--json")
    assert planned.json["measures_first"] and 4e9 < planned.json["output"]["size_bytes"] <= 4.5e9


def test_a_size_is_met_by_a_fit_whose_plan_is_then_known(cli, llama, monkeypatch):
    words = llama, "--size", "330kB", "--no-smoke", "--json", "--set", "calibration.samples=4"
    assert cli("plan", *words).json["measures_first"]
    assert "transformers" not in cli("plan", llama, "--size", "330kB").out
    output = cli("run", *words).json["output"]
    assert 300_000 < output["size_bytes"] <= 330_000 and Path(output["path"]).name == "llama-fit-330.0kb"
    planned = cli("plan", *words)
    assert planned.code == 0 and not planned.json["measures_first"]
    assert planned.json["output"]["size_bytes"] == output["size_bytes"]
    assert cli("run", *words).json["status"] == "already done" and len(list(Path().iterdir())) == 1
    monkeypatch.setattr("mqtui.jobs.fitting.KL", KL._replace(limits=(1e-12, 2e-12, 3e-12)))
    assert (
        "likely to be broken" in cli("run", *words).err and "likely to be broken" in cli("plan", *words).out
    )


def test_a_script_can_tell_that_a_plan_does_not_fit_the_gpu(cli, llama):
    words = "plan", "w8a16", "--model", llama, "--context", 64, "--json", "--gpu"
    outcome = cli(*words, card_with_room(llama, "3090", 100_000))
    assert (outcome.code, outcome.json["serve"]["fits"]) == (1, False)
    assert cli(*words, "3090").code == 0


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        (["int44"], "Did you mean int4"),
        (["absent/mine.toml"], "not a preset's file or name"),
        (["int4", "--size", "1MB", "--model", "."], "--size chooses the groups"),
        (["LLAMA", "--method", "gtpq"], "Did you mean gptq"),
    ],
)
def test_a_mistaken_command_is_explained(cli, llama, words, advice):
    outcome = cli("run", *(llama if word == "LLAMA" else word for word in words))
    assert outcome.code == 2 and advice in outcome.err


@pytest.mark.parametrize("model", ["WhisperForConditionalGeneration", "bert"])
def test_plan_refuses_a_method_that_the_model_rules_out_with_a_remedy_that_works(cli, models, model):
    words = "int4", "--model", models[model], "--no-smoke", "--set", "runtimes=[]", "--json"
    refused = cli("plan", *words, "--method", "guided")
    assert (refused.code, codes(refused)) == (2, {"cannot-calibrate"})
    assert 'method = "auto"' in refused.json["problems"][0]["remedy"]
    assert cli("run", *words, "--method", "auto").code == 0


@pytest.mark.parametrize(
    "flags", [("--device", "banana"), ("--device", "cuda:99"), ("--device", "cpu", "--backend", "triton")]
)
def test_plan_refuses_the_devices_that_run_does(cli, llama, flags):
    planned, ran = (cli(command, llama, *flags, "--json") for command in ("plan", "run"))
    assert planned.code == ran.code == 2 and codes(planned) == codes(ran)


def test_plan_refuses_a_max_kl_where_one_block_exceeds_memory(cli, tmp_path, monkeypatch):
    words = "plan", twins.write_decoder(tmp_path / "8b", twins.LLAMA_8B), "--device", "cpu", "--json"
    for total_bytes, refusals in {2 * 10**9: {"kl-not-checked"}, 8 * 10**9: set()}.items():
        monkeypatch.setattr("mqtui.plan.machine.within_container", lambda *_, size=total_bytes: (size, size))
        assert codes(cli(*words, "--set", "smoke.max_kl=0.1")) == refusals
        assert not codes(cli(*words))


@pytest.mark.auto
@pytest.mark.parametrize("family", ["ergo", "prophetnet"])
def test_a_family_that_cannot_be_calibrated_is_rounded_plainly(cli, tmp_path, monkeypatch, family):
    monkeypatch.setattr("mqtui.engine.evaluation.smoke._TOKENS", 32)
    zoo.save(family, tmp_path / "model")
    outcome = cli("run", "model", "--set", "smoke.max_new_tokens=1")
    assert outcome.code == 0 and "Method: mse" in outcome.err and "one at a time" in outcome.err


@pytest.mark.auto
def test_a_model_that_fails_in_calibration_gets_a_remedy_that_works(cli, llama, monkeypatch):
    monkeypatch.setattr("transformers.models.llama.modeling_llama.LlamaMLP.forward", lambda *_: 1 / 0)
    words = "run", llama, "--no-smoke", "--set", "calibration.samples=2"
    failed = cli(*words)
    assert failed.code == 1 and failed.err.endswith(
        "method mse, which does not run the model. See --method.\n"
    )
    assert cli(*words, "--method", "mse").code == 0


def random_settings(draw):
    """A preset's groups and keys. Many of them do not suit the model."""
    groups = [
        group(
            draw.choice(["linear", "linear", "mlp", "attention", "embedding", "lm_head", "vision", "*"]),
            draw.choice(["W4A16", "W4A16", "W3A16", "W8A8", "FP8", "NVFP4", "MXFP4A16"]),
            method=draw.choice(["auto", "auto", "auto", "mse", "imatrix", "gptq", "guided", "awq"]),
        )
        for _ in range(draw.choice([1, 1, 2]))
    ]
    data = draw.choice(["self"] * 8 + ["text.txt", "empty.txt", "broken.json", "absent.txt"])
    keys = {"runtimes": [], "calibration": {"data": data, "samples": 2, "sequence_length": 16}}
    keys |= {"kv_cache": "fp8"} if draw.random() < 0.15 else {}
    keys |= {"smoke": {"max_kl": 1000.0, "max_new_tokens": 1}} if draw.random() < 0.15 else {}
    return groups, keys


@pytest.mark.auto
def test_run_refuses_nothing_that_plan_accepts(cli, models):
    for name, text in {"text.txt": "Some words. " * 50, "empty.txt": " ", "broken.json": "[1,"}.items():
        Path(name).write_text(text)
    accepted = 0
    for seed in range(ROUNDS):
        draw = random.Random(seed)
        model, (groups, keys) = draw.choice(sorted(models)), random_settings(draw)
        words = [write_preset(Path("p.toml"), *groups, **keys), "--model", models[model], "--json"]
        words += ["--output", f"out-{seed}", *([] if "smoke" in keys else ["--no-smoke"])]
        planned, ran = cli("plan", *words), cli("run", *words)
        assert (planned.code, codes(planned)) == (ran.code, codes(ran)), (seed, model, groups, keys, ran.err)
        accepted += planned.code == 0
    assert ROUNDS / 6 < accepted < ROUNDS
