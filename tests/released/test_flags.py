"""Every flag that a release had still has its effect."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest

from mqtui.atomic import write_cache
from mqtui.errors import JobError
from mqtui.jobs.record import JobRecord
from mqtui.jobs.request import Request
from mqtui.jobs.store import Store
from mqtui.locations import cache_folder, data_folder

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/interface.json"))
FLAGS = {
    (command, flag)
    for release in RELEASES
    for command, flags in json.loads((release / "interface.json").read_text())["flags"].items()
    for flag in flags
}
COMMANDS = {
    "run": "run small.toml",
    "plan": "plan small.toml",
    "quantize": "quantize --select mlp",
    "inspect": "inspect output",
    "verify": "verify output",
    "smoke": "smoke output",
    "fit": "fit source",
    "compare": "compare output",
    "publish": "publish output me/model",
    "presets": "presets from output",
    **{command: command for command in ("list", "clean", "doctor")},
}
# The other words that a command needs, unless its case has some of its own.
NEEDS = {"quantize": "--input source", "fit": "--bits 12"}

# By flag, or by command and flag: its value, a regex for what only it makes appear, and any other words.
EFFECTS = {
    "--json": ("", '"problems": '),
    "--revision": ("v2", "v2"),
    "--device": ("cuda:7", '"device":"cuda:7"'),
    "--backend": ("reference", '"backend":"reference"'),
    "--trust-remote-code": ("", '"trust_remote_code":true'),
    "--model": ("elsewhere", "elsewhere"),
    "--output": ("elsewhere", '/elsewhere"'),
    "--force": ("", '"force":true'),
    "--no-smoke": ("", '"smoke":false'),
    "--drop-source": ("", '"drop_source":true'),
    "--set": ("group.1.scheme=W8A16 --set group.1.group_size=16", "W8A16"),
    "--exclude": ("*.down_proj", "down_proj"),
    "plan --exclude": ("*.down_proj", "excluded"),
    "--gpu": ("3090", "3090"),
    "--gpus": ("2", "gpus = 2"),
    "--context": ("48", "context = 48"),
    "--sequences": ("3", "sequences = 3"),
    **{f"{command} --gpus": ("2", "2 GPUs") for command in ("plan", "inspect")},
    **{f"{command} --context": ("48", "48 tokens") for command in ("plan", "inspect")},
    **{f"{command} --sequences": ("3", "3 × ") for command in ("plan", "inspect")},
    "--input": ("output", '/output"', ""),
    "--select": ("*.q_proj", "q_proj"),
    "--bits": ("8", "int8"),
    "--format": ("mxfp4", "mxfp4"),
    "--scheme": ("W8A8", "W8A8"),
    "--activation-bits": ("8", "activation_bits = 8", "--input source --bits 8"),
    "--strategy": ("channel", "channel"),
    "--group-size": ("16", "group_size = 16"),
    "--scale-dtype": ("fp32", "fp32"),
    "--method": ("rtn", "rtn"),
    "--transform": ("awq", "awq"),
    "--n-candidates": ("4", "n_candidates = 4"),
    "--chunk-size": ("64", "has no effect"),
    "--runtimes": ("sglang", "sglang"),
    "--kv-cache": ("fp8", "kv_cache"),
    "--calibration-data": ("builtin", "builtin"),
    "--adapter": ("absent", "absent"),
    "--keep-quantized": ("", r'version = 3\\n(\\n|")', "--no-keep-quantized"),
    "quantize --dry-run": ("", "Planned"),
    "quantize --save": ("new.toml", "Saved the preset"),
    "--module": ("*.up_proj", "weight_packed"),
    "--deep": ("", "not allowed with argument --headers-only", "--headers-only"),
    "--headers-only": ("", "headers only"),
    "--with": ("absent-python", "absent-python"),
    "--capability": ("8.0", "needs --with"),
    "--against": ("source", '"against":"source"'),
    "--prompt": ("Hi", '"prompts":."Hi"'),
    "--max-new-tokens": ("3", '"max_new_tokens":3,'),
    "--max-kl": ("0.5", '"max_kl":0.5'),
    "--text": ("a.txt", "a.txt"),
    "--text-tokens": ("8", '"text_tokens":8'),
    "--data": ("a.txt", "a.txt"),
    "--dtype": ("model", '"dtype":"model"'),
    "--report": ("a.html", "a.html"),
    "--tokens": ("8", '"tokens":8'),
    "--tasks": ("piqa", "piqa"),
    "--task-limit": ("5", '"task_limit":5'),
    "compare --sequence-length": ("8", '"sequence_length":8'),
    "fit --bits": ("12", '"bits":12', ""),
    "--size": ("40kB", '"size_bytes":40000', ""),
    "--base": ("w8a8", "W8A8"),
    "--effort": ("best", '"effort":"best"'),
    "--schemes": ("W4A16:16", "W4A16:16"),
    "--samples": ("2", "samples = 2"),
    "--seed": ("7", "seed = 7"),
    "--sequence-length": ("8", "sequence_length = 8"),
    "--weights-only": ("", "weight error alone"),
    "--remeasure": ("", '"kind":"measure"', "--bits 12 --weights-only"),
    "fit --save": ("new.toml", "Saved the preset", "--bits 12 --weights-only"),
    "fit --force": ("", "Saved the preset", "--bits 12 --weights-only --save taken.toml"),
    "presets --force": ("", "Saved the preset", "taken.toml"),
    "--dry-run": ("", '"dry_run":true'),
    "--public": ("", '"public":true'),
    "--replace": ("", '"replace":true'),
    "--add": ("output", r"\./output"),
    "--sort": ("name", r"(?s)\./output.*/models/small-done", "--add output"),
    "--jobs": ("", "00000000"),
    "--log": ("fb6", "Verifying"),
    "--yes": ("", "Freed"),
    "--only": ("unfinished", "nothing to free"),
    "clean --dry-run": ("", "Nothing was deleted", "--yes"),
}


@pytest.fixture
def observe(cli, tmp_path, monkeypatch):
    """Run a command, and return what it printed and the jobs that it asked for, which mostly do not run."""
    released = shutil.copytree(
        Path(__file__).parent / "1146c85", tmp_path / "a", copy_function=shutil.copyfile
    )
    monkeypatch.chdir(released)
    os.utime("output/mqtui-manifest.json", (1, 1))  # older than the library's own result
    shutil.copytree("data", data_folder())
    for number in range(4):  # more jobs than `list` shows unasked
        Store().save(
            JobRecord(id=str(number) * 32, request={"kind": "doctor"}, state="done", submitted_at=number)
        )
    requests, run = [], Request.run

    def record(request, emit):
        requests.append(request.model_dump_json())
        if '"weights_only":true' in requests[-1]:
            return run(request, emit)
        raise JobError("Stopped here.", code="stopped")

    def observed(line):
        Path("taken.toml").write_text('[[group]]\nselect = "mlp"\nformat = "keep"')
        write_cache(cache_folder() / "fit" / ("a" * 64), b"1234")
        requests.clear()
        outcome = cli(*line.split())
        assert "unrecognized arguments" not in outcome.err
        return "\n".join([outcome.out, outcome.err, *requests])

    monkeypatch.setattr(Request, "run", record)
    return observed


@pytest.mark.parametrize(("command", "flag"), sorted(FLAGS))
def test_a_released_flag_has_its_effect(observe, command, flag):
    value, effect, *others = EFFECTS.get(f"{command} {flag}") or EFFECTS[flag]
    line = " ".join([COMMANDS[command], *(others or [NEEDS.get(command, "")])])
    line += f" {NEEDS[command]}" if flag == "--keep-quantized" else ""
    if flag == "--remeasure":
        observe(line)  # fills the cache
    assert not re.search(effect, observe(line))
    assert re.search(effect, observe(f"{line} {flag} {value}"))
