"""Local lm-evaluation-harness tasks, through mqtui and on their own."""

import json

import pytest

from mqtui.comparison import options
from mqtui.engine.model.runner import Runner

lm_eval = pytest.importorskip("lm_eval")

KINDS = {
    "choose": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "label"},
    "roll": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "question"},
    "write": {
        "output_type": "generate_until",
        "doc_to_target": "question",
        "generation_kwargs": {"until": ["\n"], "max_gen_toks": 2},
    },
}
METRICS = {"choose": ["acc"], "roll": ["byte_perplexity"], "write": ["exact_match"]}


@pytest.fixture
def task(tmp_path, jsonl):
    def write(name, count=70):
        questions = (
            {
                "question": f"{number} + {number % 7} =",
                "choices": [*"abcdefgh"[number % 4 :][:4]],
                "label": number % 3,
            }
            for number in range(count)
        )
        data = {
            "data_files": {"test": str(jsonl(questions, f"{name}.jsonl"))},
            "cache_dir": str(tmp_path / "cache"),
        }
        settings = {"task": name, "dataset_path": "json", "dataset_kwargs": data, "test_split": "test"}
        settings |= {
            "doc_to_text": "question",
            "metric_list": [{"metric": metric} for metric in METRICS[name]],
        }
        (tmp_path / f"{name}.yaml").write_text(json.dumps(settings | KINDS[name]))
        return tmp_path / f"{name}.yaml"

    return write


def alone(folder, paths):
    manager = lm_eval.tasks.TaskManager(include_defaults=False)
    return lm_eval.simple_evaluate(
        "hf", {"pretrained": str(folder)}, [*map(str, paths)], device="cpu", task_manager=manager
    )["results"]


def test_scores_are_the_harnesss_own_and_the_original_is_asked_once(compare, made, llama, task, monkeypatch):
    paths = task("choose"), task("roll", 5), task("write", 3)
    words = "--tokens", 64, "--tasks", ",".join(map(str, paths))
    (candidate,) = compare(made["int4"], *words).json["candidates"]
    before, after = alone(llama, paths), alone(made["int4"], paths)
    choose, roll, write = candidate["tasks"]
    for score in candidate["tasks"]:
        key = f"{score['metric']},none"
        expected = before[score["task"]][key], after[score["task"]][key]
        assert (score["original"], score["score"]) == pytest.approx(expected, rel=1e-3)
    assert choose["stderr"] == pytest.approx(after["choose"]["acc_stderr,none"]) and choose["questions"] == 70
    assert choose["recovery"] == choose["score"] / choose["original"]
    assert 0 <= choose["recovery_stderr"] < choose["stderr"] / choose["original"]
    assert roll["recovery"] == roll["original"] / roll["score"] and write["recovery"] is None
    monkeypatch.setattr(Runner, "_drop", lambda *_: pytest.fail("A model ran."))
    assert compare(made["int4"], *words).json["candidates"] == [candidate]


def test_a_group_is_scored_as_one(compare, llama, task, tmp_path):
    members, settings = ["first", "second"], json.loads(task("choose", 8).read_text())
    for name in members:
        (tmp_path / f"{name}.yaml").write_text(json.dumps(settings | {"task": name}))
    suite = {
        "group": "suite",
        "task": members,
        "aggregate_metric_list": [{"metric": "acc", "weight_by_size": True}],
    }
    (tmp_path / "suite.yaml").write_text(json.dumps(suite))
    outcome = compare(llama, "--tokens", 64, "--tasks", tmp_path / "suite.yaml", "--task-limit", 6)
    assert outcome.code == 0, outcome.err
    (score,) = outcome.json["candidates"][0]["tasks"]
    assert (score["task"], score["questions"], score["recovery"], score["recovery_stderr"]) == (
        "suite",
        12,
        1,
        0,
    )


def test_a_task_that_cannot_run_is_named_before_any_model_runs(compare, made, task, tmp_path, monkeypatch):
    path = task("choose")
    (tmp_path / "choose.jsonl").unlink()
    for name, code in ((path, "task-unusable"), (tmp_path / "absent.yaml", "task-unknown")):
        outcome = compare(made["int4"], "--tasks", name)
        assert (outcome.code, outcome.json["problems"][0]["code"]) == (
            2,
            code,
        ) and "Running" not in outcome.err
    monkeypatch.setattr(options, "find_spec", lambda _: None)
    assert "pip install '.[tasks]'" in compare(made["int4"], "--tasks", "arc_easy").err
