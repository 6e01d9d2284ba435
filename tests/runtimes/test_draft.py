"""MTP heads: the verdict on vLLM's draft model, and the command that turns speculative decoding on."""

import json
import shlex
from pathlib import Path
from typing import NamedTuple

import pytest
from support import mtp, tiny, trials, twins
from support.commands import group, quantize

import mqtui
from mqtui.errors import errors_in
from mqtui.plan.usage import planned_usage
from mqtui.runtimes.serving.kernels import kernel_choice
from mqtui.verification import installed
from mqtui.verification.installed import planned_headers

INT4, FP8 = group("linear", "W4A16"), group("linear", "FP8_DYNAMIC")
ENDS = group(["embedding", "lm_head"], "W8A16")
CONTEXT = 32768


def tied(source, folder):
    weights = {name: tensor for name, tensor in tiny.tensors(source).items() if "lm_head" not in name}
    return tiny.rewrite(source, folder, weights, tie_word_embeddings=True)


class Case(NamedTuple):
    family: str
    groups: list
    status: str = "loads"
    keys: tuple = ()
    without: tuple = ()
    change: object = None
    ranks: int = 1


DENSE_HEAD = (("exclude", ["mtp"]),)
TARGETS = ("qwen3_5", "qwen3_5_moe", "deepseek_v3", "glm4_moe")
CASES = {
    **{f"{name} in int4": Case(name, [INT4]) for name in TARGETS},
    **{f"{name} in FP8": Case(name, [FP8]) for name in TARGETS},
    **{f"{name} with a dense head": Case(name, [INT4], keys=DENSE_HEAD) for name in TARGETS},
    "only the head": Case("glm4_moe", [group("mtp", "W4A16")]),
    "a head in its own scheme": Case("qwen3_5_moe", [INT4, group("mtp", "FP8_DYNAMIC")]),
    "shared ends": Case("deepseek_v3", [INT4, ENDS]),
    "shared ends without copies": Case("deepseek_v3", [INT4, ENDS], without=mtp.COPIES),
    "a tied output head": Case("qwen3_5_text", [INT4], change=tied),
    "an untied output head": Case("qwen3_5_text", [INT4, group("lm_head", "W8A16")], change=tied),
    "from FP8 blocks": Case("deepseek_v3", [INT4], change=mtp.in_fp8_blocks),
    "a head left in FP8 blocks": Case("deepseek_v3", [INT4], keys=DENSE_HEAD, change=mtp.in_fp8_blocks),
    "stacked experts": Case("qwen3_5_moe", [INT4], change=mtp.with_stacked_experts),
    "dense stacked experts": Case("qwen3_5_moe", [INT4], keys=DENSE_HEAD, change=mtp.with_stacked_experts),
    "an FP8 cache": Case("qwen3_5_moe", [FP8], keys=(("kv_cache", "fp8"),)),
    "two GPUs": Case("deepseek_v3", [INT4], ranks=2),
    "two GPUs and states": Case("qwen3_next", [INT4], ranks=2),
    "a quantized eh_proj": Case("deepseek_v3", [INT4, group("eh_proj", "W4A16")], "refuses"),
    "part of a fused set": Case("qwen3_5", [INT4], "refuses", (("exclude", ["mtp.*.k_proj"]),)),
    "an uneven split": Case("glm4_moe", [group("mtp", "W4A16", group_size=256)], "refuses", ranks=2),
    "a missing norm": Case("glm4_moe", [INT4], "loads wrong", without=("hnorm",)),
    "a missing projection": Case("qwen3_5", [INT4], "loads wrong", without=("layers.0.mlp.down_proj",)),
    "no tensors": Case("qwen3_5", [INT4], "loads wrong", without=("",)),
}


@pytest.fixture
def with_head(family, tmp_path):
    return lambda name, without=(): mtp.add_head(Path(family(name).name), tmp_path / "head", without)


@pytest.fixture
def planned(with_head, tmp_path):
    def planned(case, **serve):
        source = with_head(case.family, case.without)
        source = case.change(source, tmp_path / "changed") if case.change else source
        source = tiny.rewrite(source, tmp_path / "long", **long_context(source))
        serve = {"gpu": "H100", "gpus": case.ranks, "context": CONTEXT} | serve
        keys = {"serve": serve, "runtimes": ["vllm"], "decode_foreign": False, **dict(case.keys)}
        return trials.plan(mqtui.open_checkpoint(source), case.groups, **keys)

    return planned


def long_context(source):
    text, limit = tiny.config(source).get("text_config"), {"max_position_embeddings": CONTEXT}
    return {"text_config": text | limit} if text else limit


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_the_draft_has_a_verdict_of_its_own(planned, case):
    plan = planned(case)
    verdict, usage = plan.verdicts["vllm"], planned_usage(plan, "out")
    assert (verdict.status, verdict.draft.status) == ("loads", case.status), verdict.draft.findings
    assert not errors_in(plan.problems) and "--speculative-config" not in usage.command
    is_said = any(problem.code.startswith("draft-") for problem in plan.problems)
    assert bool(usage.speculative) == (case.status == "loads") != is_said


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_vllms_draft_loader_agrees(vllm, planned, case):
    plan = planned(case)
    kernels = kernel_choice(plan.inventory, 9.0, with_draft=True)
    answer = vllm(9.0).ask(planned_headers(plan), ranks=case.ranks, context=CONTEXT, kernels=kernels)
    assert answer.status == case.status, answer.reason
    if case.status == "loads":
        offer = planned_usage(plan, "out").speculative
        assert offer.serving.weights_bytes == pytest.approx(answer.weight_bytes, rel=0.01)
        assert offer.serving.kv_bytes == answer.kv_bytes


@pytest.mark.slow
@pytest.mark.parametrize(("without", "status"), [((), "loads"), (("enorm",), "loads wrong")])
def test_your_own_vllm_is_asked_about_the_draft(vllm, with_head, tmp_path, monkeypatch, without, status):
    class Running:
        """The tests' one vLLM, in an environment without transformers."""

        def __init__(self, _python, runtime, gpu):
            self._probe = vllm(gpu) if runtime == "vllm" else self
            self.version = None

        def __enter__(self):
            return self._probe

        def __exit__(self, *_):
            pass

    monkeypatch.setattr(installed, "LoaderProbe", Running)
    output = mqtui.open_checkpoint(quantize(with_head("glm4_moe", without), tmp_path / "out", INT4))
    verification = installed.ask_installed(output, mqtui.verify(output, values=False), Path(), [9.0])
    verdict = verification.verdicts["vllm"]
    assert verification.ok and verdict.status == "loads"
    assert (verdict.draft.status, verdict.draft.basis) == (status, "installed")


def test_a_published_head_needs_none_of_the_cache_scales_that_the_models_layers_have(cli, tmp_path):
    result = cli("inspect", twins.served_qwen(tmp_path), "--gpu", "H100", "--json").json
    assert (
        result["runtimes"]["vllm"]["draft"]["verdict"] == "loads" and result["serve"]["speculative"]["fits"]
    )


def test_a_model_without_a_head_has_no_draft(family):
    plan = trials.plan(family("qwen3_5"), [INT4])
    assert plan.verdicts["vllm"].draft is None and planned_usage(plan, "out").speculative is None


def test_a_head_of_another_family_is_untested(llama, tmp_path):
    source = tiny.rewrite(llama, tmp_path, num_hidden_layers=1, num_nextn_predict_layers=1)
    plan = trials.plan(mqtui.open_checkpoint(source), [INT4])
    assert plan.verdicts["vllm"].draft.status == "unknown" and planned_usage(plan, "out").speculative is None


def test_a_draft_that_does_not_fit_is_not_offered(planned):
    case = CASES["glm4_moe in int4"]
    room = planned(case).serving
    offer = planned_usage(
        plan := planned(case, sequences=room.room_bytes // room.kv_bytes), "out"
    ).speculative
    assert plan.serving.fits and offer.command is None and "would need" in offer.text


def test_the_plan_prints_both_commands(cli, with_head):
    arguments = "plan", "fp8", "--model", with_head("qwen3_5"), "--gpu", "4090"
    lines, result = cli(*arguments).out.splitlines(), cli(*arguments, "--json").json
    serve, offer = result["serve"], result["serve"]["speculative"]
    assert result["runtimes"]["vllm"]["draft"]["verdict"] == "loads"
    assert lines[-1] == serve["command"] and offer["command"] in lines
    assert json.loads(shlex.split(offer["command"])[-1]) == {"method": "mtp", "num_speculative_tokens": 1}
    assert offer["fits"] and offer["weights_bytes"] > serve["weights_bytes"]


def test_verify_says_that_a_declared_head_is_missing_and_passes(cli, with_head):
    outcome = cli("verify", with_head("qwen3_5", ("",)))
    assert outcome.code == 0 and "declares 1 MTP block, but the checkpoint has no" in outcome.out
