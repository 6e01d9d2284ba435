"""An output's model card: what it is, how good it is, and how to serve it and make it again."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from importlib.metadata import version
from pathlib import Path

from mqtui.checkpoint.cards import hub_id, read_metadata
from mqtui.checkpoint.files import ADAPTER_CARD, MANIFEST, PRESET_AS_RUN, SOURCE_CARD
from mqtui.checkpoint.sources import Source
from mqtui.checkpoint.tasks import has_tower
from mqtui.formats.ggml import GGUF
from mqtui.plan.entries import ModulePlan
from mqtui.plan.plan import Plan
from mqtui.plan.usage import planned_usage
from mqtui.text import counted, one_line, ranges_text, size_text
from mqtui.verification.card_metadata import front_matter
from mqtui.verification.figures import Assessed, QuantizedWeights, SmokeRecord
from mqtui.verification.manifest import Manifest
from mqtui.verification.schemes import weights_in

SIGNATURE = "Made by mqtui"

_THIS_MODEL = "THIS_MODEL"
_LEGEND = f"`{_THIS_MODEL}` stands for the path of this folder.\n\n"
_DOWNLOAD = f"```sh\n{' '.join(('hf download', _THIS_MODEL, '--local-dir', _THIS_MODEL))}\n```\n\n"
_MARKUP = re.compile(r"[\\`*_\[\]<>|&~$]")
_FIGURES = (
    ("top1_agreement", "Same most likely token", ".1%"),
    ("cosine", "Cosine of the embeddings", ".4f"),
    ("rank_agreement", "Same ranking", ".1%"),
    ("label_agreement", "Same label", ".1%"),
)


_TOWER_IMAGES = {
    "given": "The vision tower was calibrated on the images of the calibration data.",
    "drawn": "The vision tower was calibrated on pictures that mqtui drew, and on no photograph.",
    "no": "The vision tower could not be calibrated, so it was rounded by the mse method.",
}


def card_text(plan: Plan, manifest: Manifest, folder: Path) -> str:
    """It depends on neither the folder's name nor the day. `folder` holds the cards that were kept."""
    weights = weights_in(manifest)
    sections = (
        front_matter(plan, read_metadata(folder / SOURCE_CARD), read_metadata(folder / ADAPTER_CARD)),
        *_introduction(plan, weights, folder),
        "## Parts",
        *_parts(plan),
        *_calibration(plan, manifest),
        "## Quality",
        *_quality(manifest.smoke, weights),
        *_picture(plan, manifest.smoke),
        "## Serve",
        _LEGEND + "\n\n".join(_usage(plan)),
        *_runtimes(plan),
        "## Reproduce",
        *_reproduction(plan),
    )
    return "\n\n".join(sections) + "\n"


def for_repository(card: bytes, repo: str, comparison: str | None) -> bytes:
    """The card as published: its commands name the repository, and it has the section `comparison`."""
    if comparison and b"\n## Comparison" not in card:
        card = card.replace(b"\n## Serve\n", f"\n{comparison}\n\n## Serve\n".encode(), 1)
    legend = re.escape(_LEGEND.strip().encode()) + rb"\s*"
    # A command that names a file within the model needs a local copy.
    download = _DOWNLOAD.encode() if f"{_THIS_MODEL}/".encode() in card else b""
    return re.sub(legend, download, card).replace(_THIS_MODEL.encode(), repo.encode())


def _plain(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", one_line(text))


def _table(headings: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> str:
    lines = [headings, ("---",) * len(headings), *(tuple(map(_plain, row)) for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _mention(source: Source) -> str:
    if repo := hub_id(source):
        commit = f" at `{source.revision[:7]}`" if source.revision else ""
        return f"[{_plain(repo)}](https://huggingface.co/{repo}){commit}"
    return _plain(Path(source.name).name)


def _introduction(plan: Plan, weights: QuantizedWeights, folder: Path) -> Iterator[str]:
    checkpoint, adapter = plan.checkpoint, plan.checkpoint.adapter
    name = Path(hub_id((adapter or checkpoint).source) or checkpoint.short_name).name
    yield "# " + _plain(", ".join(filter(None, (name, weights.schemes_text))))
    quantized = f", and {weights.bits_text} for those that are quantized" if weights.bits_text else ""
    merged = f", with the adapter {_mention(adapter.source)} merged in," if adapter else ""
    made = "as a compressed-tensors checkpoint" if plan.quantization_config else "unquantized"
    made = "as a GGUF file, for llama.cpp, Ollama and LM Studio" if plan.preset.container == GGUF else made
    yield (
        f"{_mention(checkpoint.source)}{merged} {made}. Its weights take **{size_text(plan.size_bytes)}** "
        f"({plan.bits_per_weight:.2f} bits per weight{quantized}); "
        f"the source's take {size_text(checkpoint.size_bytes)}."
    )
    for file, owner in ((SOURCE_CARD, "source"), (ADAPTER_CARD, "adapter")):
        if (folder / file).is_file():
            licence = read_metadata(folder / file).get("license")
            terms = f" Its licence ({_plain(licence)}) applies here too." if isinstance(licence, str) else ""
            yield f"[The {owner}'s own card]({file}) is kept.{terms}"


def _method(entry: ModulePlan) -> str:
    if entry.action == "quantize":
        signed = ", signed scales" if entry.group and entry.group.signed_scales else ""
        return "the source's codes" if entry.transcoded else entry.how + signed
    return "decoded" if entry.action == "decode" else "repacked" if entry.repacked else "kept"


def _parts(plan: Plan) -> Iterator[str]:
    alike: dict[tuple[str, str, str], list[ModulePlan]] = defaultdict(list)
    for entry in plan.entries:
        if entry.tensor_count:
            module = entry.module
            part = module.role or ("embedding" if module.kind == "embedding" else "norms and others")
            alike[f"mtp: {part}" if module.place.mtp else part, entry.label, _method(entry)].append(entry)
    rows = []
    for (part, label, method), entries in sorted(alike.items()):
        layers = ranges_text(entry.module.layer for entry in entries if entry.module.layer is not None)
        count = sum(len(entry.modules) for entry in entries)
        size = size_text(sum(entry.size_bytes for entry in entries))
        rows.append((part, layers, f"{count:,}", label, method, size))
    yield _table(("Part", "Layers", "Modules", "Scheme", "Method", "Size"), rows)
    if (plan.quantization_config or {}).get("kv_cache_scheme"):
        yield "The KV cache is quantized too."


def _calibration(plan: Plan, manifest: Manifest) -> Iterator[str]:
    if (
        any(entry.needs_calibration and entry.module.role != "vision" for entry in plan.entries)
        or plan.cached_attention
    ):
        calibration, shape = plan.preset.calibration, manifest.calibration_shape
        data = file.name if (file := plan.preset.calibration_file) else calibration.data
        origin = "that comes with mqtui" if calibration.is_builtin else f"from {_plain(data)}"
        origin = "that the model wrote itself" if calibration.is_sampled else origin
        amount = f"{counted(shape[0], 'sequence')} of {counted(shape[1], 'token')} of " if shape else ""
        most = "up to " if shape and not calibration.is_sampled else ""  # the text may have been shorter
        yield f"Calibrated on {most}{amount}text {origin}."
    if manifest.tower_images:
        yield _TOWER_IMAGES[manifest.tower_images]


def _quality(smoke: SmokeRecord | None, weights: QuantizedWeights) -> Iterator[str]:
    rows = []
    if smoke and smoke.kl is not None:
        known = smoke.kl_low is not None and smoke.kl_high is not None
        interval = f" (95% interval {smoke.kl_low:.3g} to {smoke.kl_high:.3g})" if known else ""
        rows.append(("KL divergence, in nats", f"{smoke.kl:.3g}{interval}"))
    for key, label, form in _FIGURES:
        if (figure := getattr(smoke, key, None)) is not None:
            rows.append((label, format(figure, form)))
    if smoke and smoke.picture and smoke.picture.kl is not None:
        rows.append(("KL divergence on a picture", f"{smoke.picture.kl:.3g}"))
    if not (smoke and rows):
        yield "Not measured: the job did not compare this checkpoint with its original."
        return
    assessed = Assessed.model_validate(vars(smoke) | vars(weights))
    yield " ".join(filter(None, (assessed.assessment, assessed.next_step)))
    yield _table(("Against the original", "Measured"), rows)
    text = f"the original's answers to {counted(len(smoke.prompts), 'prompt')}"
    if smoke.text_id:
        text = "mqtui's bundled text (written by a language model) and any answers that the original gave"
    amount = counted(smoke.tokens, "token") if smoke.tokens else counted(smoke.sequences or 0, "sequence")
    loader = "transformers" if smoke.loader == "transformers" else "mqtui's own loader"
    yield (
        f"Measured by mqtui's smoke test, with {loader}: both models read the same {amount} of {text}. "
        "That shows how far the outputs moved; it is not a benchmark of any task."
    )
    if smoke.status == "failed":
        yield "**The checkpoint failed that test.**"


def _picture(plan: Plan, smoke: SmokeRecord | None) -> Iterator[str]:
    picture = smoke.picture if smoke else None
    if picture and not picture.skipped:
        scored = f", and was scored on {picture.tokens} tokens that describe it" if picture.tokens else ""
        shown = "It was shown one picture of shapes and a word, which mqtui drew"
        yield f"{shown}{scored}. No photograph was tried."
    elif picture or has_tower(plan.checkpoint):
        yield "No image was tried."


def _runtimes(plan: Plan) -> Iterator[str]:
    rows = []
    for runtime, verdict in plan.verdicts.items():
        needs = (
            need if need and verdict.may_load else "" for need in (verdict.min_version, verdict.least_gpu)
        )
        rows.append((f"{runtime} {verdict.version}", verdict.text, *needs))
    yield _table(("Runtime", "Verdict", "Minimum version", "Minimum GPU"), rows)
    yield f"`mqtui verify {_THIS_MODEL}` gives the reasons."


def _usage(plan: Plan) -> Iterator[str]:
    usage = planned_usage(plan, _THIS_MODEL)
    yield from (f"```sh\n{command}\n```" for command in (usage.command, usage.ollama) if command)
    if (offer := usage.speculative) and offer.command:
        yield from (offer.text, f"```sh\n{offer.command}\n```")
    if usage.python:
        yield f"```python\n{usage.python}\n```"
        yield from filter(None, [usage.python_note])
    if not (usage.command or usage.python):
        yield f"No runtime loads it. `mqtui smoke {_THIS_MODEL}` runs it with mqtui's own loader."


def _reproduction(plan: Plan) -> Iterator[str]:
    checkpoint = plan.checkpoint
    is_own_text = plan.needs_calibration and plan.preset.calibration_file
    local = {
        ("--model", "MODEL"): checkpoint.source.revision is None,
        ("--set", "adapter=ADAPTER"): checkpoint.adapter and checkpoint.adapter.source.revision is None,
        ("--set", "calibration.data=TEXT"): is_own_text,
    }
    flags = [word for flag, is_local in local.items() if is_local for word in flag]
    yield (
        f"{SIGNATURE} {version('mqtui')} from [{PRESET_AS_RUN}]({PRESET_AS_RUN}). "
        f"[{MANIFEST}]({MANIFEST}) holds each module's error and each file's checksum."
        + (" Words in capitals stand for your copy of files that were local." if flags else "")
    )
    yield f"```sh\n{' '.join(('mqtui run', PRESET_AS_RUN, *flags, '--output', '../reproduced'))}\n```"
