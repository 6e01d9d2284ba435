"""What the evidence matrix and its sample in the tests share: schemes, recipes and trials."""

import contextlib
import io
import json
import tempfile
from itertools import islice, product
from pathlib import Path

import torch
import transformers
from pydantic import ValidationError

import mqtui
from mqtui.containers.compressed_tensors.inventory import Inventory
from mqtui.engine.evaluation.decoded import decoded_logits, expected_logits
from mqtui.errors import errors_in
from mqtui.formats.registry import written_formats
from mqtui.formats.schemes import SHORTHANDS
from mqtui.preset.files import build_preset
from mqtui.preset.model import Group
from mqtui.runtimes.loader_probe import Answer
from mqtui.runtimes.serving.kernels import kernel_choice
from support import tiny
from support.commands import preset_table

TOKENS = list(range(4, 24))
_PROMPTS = torch.arange(4, 36).reshape(4, 8)
GROUP_SIZES = (16, 32, 64, 128, 256)
AWKWARD_SIZES = (
    {"hidden_size": 128, "head_dim": 32, "moe_intermediate_size": 128, "vocab_size": 128},
    {"hidden_size": 576, "num_attention_heads": 9, "num_key_value_heads": 3, "intermediate_size": 1536},
    {"intermediate_size": 192, "moe_intermediate_size": 192, "vocab_size": 1001},
    {"hidden_size": 192, "num_attention_heads": 6, "head_dim": 32, "moe_intermediate_size": 96},
    {"intermediate_size": 352, "moe_intermediate_size": 64, "vocab_size": 1000},
)
"""Replacements for the tiny models' sizes, which 128 does not always divide."""


USUAL_RECIPES = {
    "int4": [{"select": "linear", "scheme": "W4A16", "group_size": 32}],
    "fp8": [{"select": "linear", "scheme": "FP8_DYNAMIC"}],
    "int4 and W8A8": [
        {"select": "linear", "scheme": "W4A16", "group_size": 64},
        {"select": "attention", "scheme": "W8A8"},
    ],
    "four schemes": [
        {"select": "linear", "scheme": "W8A16", "group_size": 32},
        {"select": "linear", "layers": "1", "scheme": "W4A16"},
        {"select": "attention", "layers": "0", "scheme": "W5A16", "group_size": 32},
        {"select": "attention", "layers": "1", "scheme": "FP8_DYNAMIC"},
    ],
}


def label(settings):
    return Group(select="*", **settings).target().label


def _every_scheme():
    for name, format in written_formats().items():
        for bits, strategies in format.strategies.items():
            options = product(strategies, (*GROUP_SIZES, None), (True, False), (True, False))
            for strategy, group_size, symmetric, dynamic in options:
                settings = {"format": name, "activation_bits": bits, "strategy": strategy}
                settings |= {"group_size": group_size, "symmetric": symmetric, "dynamic": dynamic}
                with contextlib.suppress(ValidationError):
                    yield label(settings), settings


EVERY_SCHEME = dict(_every_scheme())
"""By label, the settings of each scheme that a preset can ask for, with the usual group sizes."""
NAMED_SCHEMES = {label({"scheme": name}): name for name in SHORTHANDS}


def plan(checkpoint, groups, **keys):
    return mqtui.resolve(checkpoint, build_preset(preset_table(*groups, **{"runtimes": []} | keys)))


def random_plans(checkpoint, random, count):
    """Of recipes that mqtui would write, if it were for no runtime."""
    plans = (plan(checkpoint, _random_recipe(checkpoint, random)) for _ in range(10 * count))
    return list(islice((planned for planned in plans if not errors_in(planned.problems)), count))


def _random_recipe(checkpoint, random):
    """Two to four groups over roles, projections and layers, as people mix them, mistakes included."""
    modules = [module_set[0] for module_set in checkpoint.module_sets if module_set[0].kind != "other"]
    roles = sorted({module.role for module in modules if module.role} - {"vision"})
    leaves = sorted({"*." + module.name.rpartition(".")[2] for module in modules if "." in module.name})
    groups = []
    for _ in range(random.randint(2, 4)):
        schemes = random.choice([NAMED_SCHEMES, NAMED_SCHEMES, EVERY_SCHEME])
        group = EVERY_SCHEME[random.choice(list(schemes))]
        group = group | {"select": random.choice(leaves if random.random() < 0.2 else [*roles, "linear"])}
        if random.random() < 0.3:
            group["layers"] = str(random.randrange(max(1, checkpoint.layer_count)))
        groups.append(group)
    return groups


@torch.no_grad()
def _first_logits(folder):
    """Load with stock transformers and generate, or only run a model that cannot."""
    model_class = getattr(transformers, tiny.config(folder)["architectures"][0])
    model, notes = model_class.from_pretrained(folder, dtype="auto", output_loading_info=True)
    inputs = _PROMPTS
    if model.main_input_name == "input_features":
        inputs = torch.linspace(-1, 1, model.config.num_mel_bins * 3000).reshape(1, -1, 3000).to(model.dtype)
    if not model.can_generate():
        return model(inputs)[0], notes
    settings = {
        "max_new_tokens": 2,
        "do_sample": False,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    return model.generate(inputs, **settings).logits[0], notes


def try_in_transformers(folder, expected=None, max_error=0.25):
    """The answer and the logits. Eight-bit rounding stays below `max_error`; a wrong weight gives 1."""
    try:
        with contextlib.redirect_stderr(io.StringIO()):
            logits, notes = _first_logits(folder)
    except Exception as error:
        return Answer("refuses", error=f"{type(error).__name__}: {error}"), None
    missing, unread = sorted(notes["missing_keys"]), sorted(notes["unexpected_keys"])
    if missing or unread:
        return Answer("loads wrong", never_loaded=missing, unread=unread), logits
    if expected is not None and not tiny.relative_error(logits, expected) < max_error:
        return Answer("loads wrong", error="its logits are wrong"), logits
    return Answer("loads"), logits


def write(checkpoint, groups, folder, **keys):
    """Quantize by plain rounding, with signed scales wherever a scheme admits them, and open the result."""
    folder.mkdir(exist_ok=True)
    (folder / "rows.json").write_text(json.dumps([{"input_ids": TOKENS}]))
    calibration = {"data": str(folder / "rows.json"), "samples": 1, "sequence_length": len(TOKENS)}
    schemes = (Group(**group).target() for group in groups)
    groups = [
        group | {"method": "rtn", "signed_scales": scheme.admits_signed_scales} if scheme else group
        for group, scheme in zip(groups, schemes, strict=True)
    ]
    mqtui.run(plan(checkpoint, groups, calibration=calibration, **keys), folder / "output", smoke=False)
    return mqtui.open_checkpoint(folder / "output")


def run_in_transformers(checkpoint, groups, expected=None, **keys):
    """Quantize, load and generate. Without `expected` logits, the decoded weights supply them."""
    with tempfile.TemporaryDirectory() as scratch:
        output = write(checkpoint, groups, Path(scratch), **keys)
        if expected is not None:
            return try_in_transformers(Path(output.name), expected)[0]
        decoded = decoded_logits(output, _PROMPTS)[:, -1]
        bits = min(module.scheme.activation_bits for module in output.modules.values() if module.scheme)
        return try_in_transformers(Path(output.name), decoded, 0.5 if bits == 4 else 0.2)[0]


def compute_in_vllm(probe, checkpoint, gpu):
    """With the flags that the printed command has for that GPU."""
    with expected_logits(checkpoint, TOKENS) as expected:
        return probe.compute(checkpoint, expected, kernel_choice(Inventory.stored(checkpoint), gpu))
