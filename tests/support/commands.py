"""Presets, plans and jobs in a line each."""

import hashlib
import json
from typing import NamedTuple

import tomli_w

import mqtui
from mqtui.preset.files import build_preset
from mqtui.preset.model import UNQUANTIZED

INT4 = {"scheme": "W4A16", "group_size": 32}
QUICK_FIT = ("--effort=quick", "--samples=2", "--sequence-length=16", "--device=cpu", "--backend=reference")


class Outcome(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


def group(select, scheme=None, **keys):
    return {"select": select, **({"scheme": scheme} if scheme else {}), **keys}


def preset_table(*groups, **keys):
    """Unless a test says otherwise: no calibration, positive scales, and other tools' modules decoded."""
    plain = {"method": "mse", "signed_scales": False}
    groups = [own if own.get("format") in UNQUANTIZED else plain | own for own in groups]
    return {**({} if "version" in keys else {"decode_foreign": True}), **keys, "group": groups}


def plan(source, *groups, **keys):
    return mqtui.resolve(mqtui.open_checkpoint(source), build_preset(preset_table(*groups, **keys)))


def make_plan(source, *groups, **keys):
    """A plan for no runtime in particular, so that only the engine is under test, and with little text."""
    planned = plan(source, *groups, **{"runtimes": []} | keys)
    if planned.needs_calibration and "calibration" not in keys:
        return make_plan(source, *groups, **keys, calibration={"samples": 16, "sequence_length": 32})
    return planned


def execute(planned, output, emit=None, device="cpu", smoke=False):
    """Run a plan, and return its events unless `emit` takes them."""
    events = []
    mqtui.run(planned, output, device=device, smoke=smoke, progress=emit or events.append)
    return events


def quantize(source, output, *groups, smoke=False, **keys):
    execute(make_plan(source, *groups, **keys), output, device="auto", smoke=smoke)
    return output


def write_preset(path, *groups, **keys):
    path.write_text(tomli_w.dumps(preset_table(*groups, **keys)))
    return path


def messages(subject, severity):
    return "\n".join(problem.message for problem in subject.problems if problem.severity == severity)


def digests(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): hashlib.sha256(path.read_bytes()).hexdigest() for path in files}
