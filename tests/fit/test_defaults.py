"""What a fit does when it is told only the budget, on models of real size that have headers and no values."""

import pytest
from support import tiny, twins

import mqtui
from mqtui.fit import effort
from mqtui.fit.budget import Budget
from mqtui.fit.choices import Choices
from mqtui.fit.measurement import Measurement, fittable_module_sets, weight_shares
from mqtui.fit.options import FitOptions, divides
from mqtui.fit.prediction import predict, typical_error
from mqtui.jobs.fitting import FitFlow
from mqtui.plan.machine import Machine, Speed
from mqtui.plan.plan import resolve
from mqtui.preset.files import build_preset
from mqtui.runtimes.gpus import GIB, find_gpu

SHORT = ("--samples", 2, "--sequence-length", 16, "--device", "cpu", "--backend", "reference", "--json")
TWO_3090S = {"gpu": "2x3090", "context": "32k"}


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    configs = {"8b": twins.LLAMA_8B, "70b": twins.LLAMA_70B | {"max_position_embeddings": 131072}}
    folder = tmp_path_factory.mktemp("twins")
    return {
        name: mqtui.open_checkpoint(twins.write_decoder(folder / name, own)) for name, own in configs.items()
    }


def solved(checkpoint, budget, options=None, **keys):
    """The fit, if every scheme had its typical error and every weight mattered alike."""
    flow = FitFlow.of(checkpoint, build_preset(keys), options or FitOptions(), budget)
    settled, module_sets = flow.request.settled, fittable_module_sets(checkpoint, embeddings=True)
    shares, schemes = weight_shares(checkpoint, module_sets), settled.choices()
    costs = {
        first.name: {
            scheme.label: shares[first.name] * typical_error(scheme, first.shape[1])
            for scheme in schemes
            if divides(scheme, first)
        }
        for first, *_ in module_sets
    }
    flow.measurement = Measurement(schemes=settled.scheme_names, method="mse", text_shape=None, costs=costs)
    flow.solve(budget)
    assert not flow.reranking(flow.within(budget), budget)
    return flow


@pytest.mark.parametrize("budget", [("--gpu", "3090"), ("--size", "1GB"), ("--bits", 16)])
def test_a_model_that_fits_as_it_is_is_not_measured(cli, llama, user_folders, tmp_path, budget):
    outcome = cli("fit", llama, *budget, "--save", tmp_path / "fitted.toml", "--json")
    assert outcome.code == 0 and outcome.json["fits_as_is"] and "as it is" in outcome.err
    assert not list(user_folders.rglob("fit/*")) and "Measuring" not in outcome.err
    assert {own["format"] for own in outcome.json["modules"] if own["role"] == "mlp"} == {"int8"}
    assert cli("plan", tmp_path / "fitted.toml").code == 0


@pytest.mark.parametrize("name", ["auto", "quick"])
def test_a_70b_on_two_3090s_at_32k_gets_3_bits(large, name):
    plan = solved(large["70b"], Budget(), FitOptions(effort=name), serve=TWO_3090S).best
    assert plan.serving.fits and 0 <= plan.serving.free_bytes < 0.1 * GIB
    widths = {entry.scheme.bits for entry in plan.entries if entry.scheme}
    assert min(widths) == 3


@pytest.mark.auto
@pytest.mark.parametrize(
    ("model", "card", "cores", "measured"),
    [
        ("8b", "4090", 8, "guided"),
        ("70b", "4090", 8, "guided"),
        ("8b", None, 2, "guided"),
        ("70b", None, 8, "imatrix"),
        ("70b", None, 2, None),
    ],
)
def test_the_default_is_affordable_and_says_its_time_first(large, monkeypatch, model, card, cores, measured):
    speed = Speed(cores * 200e9, cores * 55e9, cores * 6e9, 8e-6)
    monkeypatch.setattr("mqtui.plan.machine._cpu_speed", lambda: speed)
    for free_bytes in (60 * GIB, GIB):
        machine = Machine(free_bytes, 64 * GIB, card and find_gpu(card))
        monkeypatch.setattr("mqtui.jobs.measure.this_machine", lambda *_, machine=machine: machine)
        request = FitFlow.of(large[model], build_preset({}), FitOptions(), Budget(bits=4.5)).request
        assert request.settled.measured_method == measured
        assert request.settled.weights_only == (measured is None)
    int4 = resolve(large[model], mqtui.load_preset("int4"), machine)
    assert (
        Choices.of(large[model], request.recipe.preset, request.settled).smallest.on(machine).auto.method
        == int4.auto.method
    )
    (note,) = request.preflight()
    assert "Measuring will take" in note.message and "and quantizing about" in note.message
    assert request.measuring_s < effort.MOST_MEASURING_S


@pytest.mark.parametrize("name", ["int3", "int4"])
def test_the_default_is_predicted_to_lose_less_than_a_bundled_preset_of_its_size(large, name):
    fixed = mqtui.resolve(large["8b"], mqtui.load_preset(name))
    flow = solved(large["8b"], Budget(fixed.size_bytes))
    assert flow.best.size_bytes <= fixed.size_bytes
    assert predict(flow.best, flow.measurement).cost < predict(fixed, flow.measurement).cost
    assert {group.method for group in flow.best.preset.groups if group.target()} == {"auto"}


def test_it_says_what_a_runtime_costs_and_transformers_takes_every_width(llama):
    checkpoint = mqtui.open_checkpoint(llama)

    def fit(*runtimes):
        flow = solved(checkpoint, Budget(bits=7), runtimes=runtimes, exclude=["embedding"])
        costs = [note.message for note in flow.notes() if note.code == "runtime-costs-accuracy"]
        return predict(flow.best, flow.measurement).cost, costs

    least, notes = fit("vllm")
    assert notes == [] and fit("vllm", "transformers") == (least, [])
    cost, (note,) = fit("vllm", "sglang")
    assert note.startswith("sglang") and f"{cost:.3g}" in note and cost > 1.05 * least


def test_a_runtime_without_integers_gets_floats(llama):
    plan = solved(mqtui.open_checkpoint(llama), Budget(bits=10), runtimes=["tensorrt-llm"]).best
    assert plan.verdicts["tensorrt-llm"].may_load
    assert not any(entry.scheme.is_integer for entry in plan.entries if entry.scheme)


def test_a_poor_result_is_foretold(llama):
    for factor, is_poor in ((1, False), (100, True)):
        flow = solved(mqtui.open_checkpoint(llama), Budget(bits=5))
        costs = flow.measurement.costs
        costs = {name: {label: factor * own[label] for label in own} for name, own in costs.items()}
        flow.measurement = flow.measurement.model_copy(update={"costs": costs, "text_shape": (2, 16)})
        assert ("poor-fit" in [note.code for note in flow.notes()]) == is_poor


@pytest.mark.parametrize("family", ["bert", "t5"])
def test_a_model_that_predicts_no_text_goes_by_weight_error(cli, tmp_path, family):
    outcome = cli("fit", tiny.save(family, tmp_path / family), "--bits", 12, "--runtimes", "", *SHORT)
    assert outcome.code == 0 and outcome.json["estimate"] == "weight error"
    assert "does not predict text" in outcome.err


def test_the_time_is_said_before_the_model_is_read(cli, llama):
    said = cli("fit", llama, "--bits", 6, "--schemes", "W4A16:32", *SHORT).err
    assert said.index("Measuring will take") < said.index("Sampling")
