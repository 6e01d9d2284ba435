"""Fits for GGUF, where any tensor may have any type and one tensor serves a tied pair."""

import random

import pytest
import torch
from support import llama_cpp, tiny, twins
from support.commands import group, messages, plan, quantize
from support.predictions import ours

import mqtui
from mqtui.engine.calibration.data import load_samples
from mqtui.engine.context import RunContext
from mqtui.engine.hardware.devices import choose_hardware
from mqtui.engine.io.reader import Reader
from mqtui.engine.sensitivity.measure import measure, rerank
from mqtui.errors import InputError
from mqtui.fit.budget import Budget
from mqtui.fit.effort import MOST_MEASURING_S
from mqtui.fit.measurement import Measurement, fittable_module_sets
from mqtui.fit.options import FitOptions, divides
from mqtui.fit.prediction import predict, typical_error
from mqtui.jobs.fitting import FitFlow
from mqtui.plan.machine import Machine, Speed
from mqtui.preset.files import build_preset, parse_preset, preset_text
from mqtui.runtimes.gpus import GIB, find_gpu

EMBEDDING, HEAD = "model.embed_tokens", "lm_head"
WIDE = {"Q8_0", "BF16"}
TEXT = {"samples": 16, "sequence_length": 64}


def solved(source, budget, fragile="none", options=None, **keys):
    """A fit on invented costs, by which the modules whose names have `fragile` in them matter most."""
    checkpoint = mqtui.open_checkpoint(source)
    base = build_preset({"container": "gguf", **keys})
    flow, rng = FitFlow.of(checkpoint, base, options or FitOptions(), budget), random.Random(0)
    settled, costs = flow.request.settled, {}
    for first, *_ in fittable_module_sets(checkpoint, embeddings=True):
        weight = rng.uniform(1, 2) * (300 if fragile in first.name else 1)
        schemes = (scheme for scheme in settled.choices() if divides(scheme, first))
        costs[first.name] = {own.label: weight * typical_error(own, first.shape[1]) for own in schemes}
    flow.measurement = Measurement(
        schemes=settled.scheme_names, method="mse", text_shape=(2, 16), costs=costs
    )
    flow.request.preflight()
    flow.solve(budget)
    return flow


def fitted(source, budget, *arguments, **keys):
    best = solved(source, budget, *arguments, **keys).within(budget)
    return mqtui.resolve(best.checkpoint, parse_preset(preset_text(best.preset)))


def labels(planned, part):
    return {entry.label for name, entry in planned.entry_of.items() if part in name}


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    return llama_cpp.save("llama", tmp_path_factory.mktemp("tied"), torch.float32, tie_word_embeddings=True)


@pytest.mark.parametrize("effort", ["auto", "quick"])
def test_q_k_and_v_get_types_of_their_own_and_the_whole_file_is_within_the_size(tied, effort):
    size_bytes = plan(tied, group(["linear", "embedding"], "Q4_K"), container="gguf").size_bytes
    best = fitted(tied, Budget(size_bytes), "v_proj", FitOptions(effort=effort))
    assert 0.97 * size_bytes < best.size_bytes <= size_bytes and not messages(best, "error")
    assert labels(best, "v_proj") <= WIDE
    assert labels(best, "q_proj") | labels(best, EMBEDDING) <= {"Q2_K", "Q3_K", "IQ4_XS", "Q4_K"}


@pytest.mark.parametrize("use", [EMBEDDING, HEAD])
def test_either_use_of_a_tied_tensor_earns_it_bits(tied, use):
    best = fitted(tied, Budget(bits=5.5), use)
    assert best.entry_of[EMBEDDING].label in WIDE and best.entry_of[HEAD].size_bytes == 0


def test_a_base_that_names_the_head_decides_the_tied_tensor(tied):
    best = fitted(tied, Budget(bits=5.5), EMBEDDING, group=[group("lm_head", "Q4_0")])
    assert best.entry_of[EMBEDDING].label == "Q4_0"


def test_the_experts_of_one_projection_share_a_type_and_the_projections_do_not(tmp_path):
    source = llama_cpp.save(
        "qwen3_moe", tmp_path, stacked=True, moe_intermediate_size=256, norm_topk_prob=True
    )
    best = fitted(source, Budget(bits=5.5), "0.down_proj")
    assert not messages(best, "error")
    assert labels(best, "1.down_proj") <= WIDE and not labels(best, "1.up_proj") & WIDE


def test_a_width_that_no_k_type_divides_gets_types_with_short_blocks(tmp_path):
    best = fitted(tiny.save("llama", tmp_path), Budget(bits=5.5))
    assert labels(best, "q_proj") <= {"IQ4_NL", "Q5_0", "Q8_0"}


def test_another_containers_scheme_is_refused(tied):
    with pytest.raises(InputError, match="gguf"):
        fitted(tied, Budget(bits=5.5), options=FitOptions(schemes=("W4A16",)))


@pytest.mark.auto
@pytest.mark.parametrize("config", [twins.LLAMA_8B, twins.LLAMA_70B], ids=["8b", "70b"])
def test_a_large_model_is_measured_within_the_hour_on_one_card(tmp_path, monkeypatch, config):
    monkeypatch.setattr("mqtui.plan.machine._cpu_speed", lambda: Speed(1600e9, 440e9, 48e9, 8e-6))
    machine = Machine(60 * GIB, 64 * GIB, find_gpu("4090"))
    monkeypatch.setattr("mqtui.jobs.measure.this_machine", lambda *_: machine)
    tiny.save_tokenizer(source := twins.write_decoder(tmp_path, config))
    base = build_preset({"container": "gguf"})
    request = FitFlow.of(mqtui.open_checkpoint(source), base, FitOptions(), Budget(bits=4.5)).request
    assert request.settled.measured_method == "guided" and request.measuring_s < MOST_MEASURING_S


def test_a_fit_fills_a_laptops_memory_beside_the_context(llama_8b):
    best = fitted(llama_8b, Budget(), serve={"gpu": "8GB RAM", "context": "4k"})
    assert best.serving.fits and best.serving.free_bytes < 0.05 * GIB and not best.preset.kv_cache


def slow_share(planned):
    """Of the blocks' weights, in the types that a CPU multiplies at half Q4_K's speed."""
    blocks = [entry for entry in planned.entries if entry.scheme and entry.module.layer is not None]
    slow = [entry for entry in blocks if entry.label in ("Q3_K", "IQ4_XS", "Q5_K", "Q6_K")]
    return sum(own.size_bytes for own in slow) / sum(own.size_bytes for own in blocks)


@pytest.fixture(scope="module")
def llama_8b(tmp_path_factory):
    tiny.save_tokenizer(source := twins.write_decoder(tmp_path_factory.mktemp("8b"), twins.LLAMA_8B))
    return source


Q4_K_M, Q5_K_M, IQ4_XS = Budget(4_920_000_000), Budget(5_730_000_000), Budget(4_450_000_000)


@pytest.mark.parametrize("keys", [{}, {"serve": {"gpu": "16GB RAM"}}], ids=["no-target", "ram"])
def test_a_fit_to_the_size_of_q4_k_m_is_mostly_in_the_type_that_makes_it_fast(llama_8b, keys):
    flow = solved(llama_8b, Q4_K_M, **keys)
    assert flow.reranking(best := flow.within(Q4_K_M), Q4_K_M) is None
    assert slow_share(best) < 0.3 and best.size_bytes > 0.99 * Q4_K_M.size_bytes
    assert "speed-costs-accuracy" in [note.code for note in flow.notes()]
    shown = min(flow.fitter.frontier(1000), key=lambda point: abs(point.size_bytes - Q4_K_M.size_bytes))
    assert shown.cost == pytest.approx(predict(best, flow.measurement).cost, rel=0.04)


@pytest.mark.parametrize(
    ("budget", "keys"),
    [
        (IQ4_XS, {}),
        (Q5_K_M, {}),
        (Q4_K_M, {"serve": {"gpu": "4090"}}),
        (Q4_K_M, {"options": FitOptions(schemes=("IQ4_XS", "Q4_K", "Q5_K"))}),
    ],
    ids=["smaller", "larger", "gpu", "named-types"],
)
def test_no_accuracy_is_given_for_speed_elsewhere(llama_8b, budget, keys):
    flow = solved(llama_8b, budget, **keys)
    flow.reranking(best := flow.within(budget), budget)
    assert slow_share(best) > 0.6
    assert "speed-costs-accuracy" not in [note.code for note in flow.notes()]


@torch.no_grad()
def shown_kl(source, output, rows=slice(None)):
    hardware = choose_hardware("cpu")
    reader = Reader(mqtui.open_checkpoint(source), hardware.backend)
    tokens = load_samples(
        reader, build_preset({"calibration": TEXT}).calibration, RunContext(hardware)
    ).tokens[rows]
    p, q = (model(tokens).logits.log_softmax(-1) for model in (tiny.load(source), ours(output).float()))
    return (p.exp() * (p - q)).sum(-1).mean().item()


def test_a_tied_tensors_predicted_kl_is_that_of_both_its_uses(tied, tmp_path):
    groups = group("linear", format="keep"), group("embedding", "Q4_K")
    planned = plan(tied, *groups, container="gguf")
    options, base = FitOptions(schemes=("Q4_K",), method="mse", container="gguf"), {"calibration": TEXT}
    inputs = build_preset(base), options, RunContext(choose_hardware("cpu")), "cpu"
    measurement = rerank([planned], *inputs, measure(planned.checkpoint, *inputs))
    output = quantize(tied, tmp_path / "output", *groups, container="gguf")
    actual = shown_kl(tied, output)
    assert predict(planned, measurement).cost == pytest.approx(actual, rel=0.25)
    assert measurement.kl_of(planned) == pytest.approx(shown_kl(tied, output, slice(8, None)), rel=0.05)


def test_a_tied_tensor_is_rounded_for_the_head_too(tmp_path):
    """A large bias makes the last hidden states nearly constant, so only the head's errors count."""
    settings = {"tie_word_embeddings": True, "num_hidden_layers": 1, "attention_bias": True}
    source = llama_cpp.save("llama", tmp_path / "model", torch.float32, **settings)
    model = tiny.load(source)
    model.model.layers[0].self_attn.o_proj.bias.data *= 200
    model.save_pretrained(source)
    kls = {}
    for method in ("mse", "guided"):
        groups = group("linear", format="keep"), group("embedding", "Q4_K", method=method)
        output = quantize(source, tmp_path / method, *groups, container="gguf", calibration=TEXT)
        kls[method] = shown_kl(source, output)
    assert kls["guided"] < 0.2 * kls["mse"]
