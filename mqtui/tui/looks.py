"""Themes, colours and the small pieces of text that several screens share.

Names, paths and messages reach the screen only as `Content` or `Text` made here or from `printable`,
never as strings, which Textual would read as markup.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from textual.color import Color, Gradient
from textual.content import Content
from textual.theme import Theme
from textual.widget import Widget

from mqtui.errors import MqtuiError, Problem, Severity, from_os_error, pointing_to
from mqtui.events import Note, Stage
from mqtui.formats.schemes import Scheme
from mqtui.jobs.outcome import Outcome
from mqtui.plan.plan import Plan
from mqtui.preset.model import Group, Preset
from mqtui.preset.selectors import REGEX_PREFIX, ROLES
from mqtui.runtimes.verdicts import Verdict
from mqtui.text import one_line, printable, size_text
from mqtui.verification.figures import Figures
from mqtui.verification.quality import KL_MEANING

DARK = Theme(
    "mqtui-dark",
    primary="#6ea8fe",
    secondary="#b594f7",
    accent="#f5b85c",
    foreground="#dde3ee",
    background="#10141c",
    surface="#181e2a",
    panel="#252e40",
    success="#6fd49a",
    warning="#f5c96b",
    error="#f7768e",
    variables={
        "block-cursor-background": "#2f4670",
        "block-cursor-foreground": "#ffffff",
        "block-cursor-blurred-background": "#222b3c",
        "footer-background": "#10141c",
    },
)
LIGHT = Theme(
    "mqtui-light",
    primary="#2560c9",
    secondary="#7547d1",
    accent="#b45f06",
    foreground="#1f2633",
    background="#fafbfd",
    surface="#eef1f6",
    panel="#dde3ee",
    success="#18794a",
    warning="#96660a",
    error="#c62a48",
    dark=False,
    variables={
        "block-cursor-background": "#c9dbfb",
        "block-cursor-foreground": "#10141c",
        "block-cursor-blurred-background": "#e3e9f4",
        "footer-background": "#fafbfd",
    },
)

# By type, bits and the type of the scales: warm for four bits and cool for eight.
# The second hue is for quantized inputs, or for a table of levels.
_HUES = {
    ("int", 2, None): (0, 0),
    ("int", 3, None): (10, 10),
    ("int", 4, None): (36, 16),
    ("int", 5, None): (56, 56),
    ("int", 6, None): (100, 100),
    ("int", 7, None): (185, 185),
    ("float", 4, "e4m3"): (330, 350),
    ("float", 4, "e8m0"): (285, 305),
    ("int", 8, None): (150, 175),
    ("float", 8, None): (200, 220),
    ("float", 8, "e8m0"): (255, 255),
}
_OTHER_HUE = 75
_MOST_GROUPS_NAMED = 3
_LARGE_BYTES = 4e9
HEAT = Gradient.from_colors("#27457a", "#2f8f9d", "#e0c35a", "#ef8a3c", "#e0405a")

_SEVERITIES = {
    "error": ("✗", "$text-error"),
    "warning": ("!", "$text-warning"),
    "note": ("·", "$foreground-muted"),
}
_CONTROLS = {
    "output": "Run › Output",
    "device": "Run › Device",
    "method": "Run › Method",
    "runtimes": "Settings › Runtimes",
    "smoke": "Run › Smoke test",
    "force": "Run › Replace",
    "replace": "Publish › Replace",
    "public": "Publish › Public",
    "drop_source": "Run › Drop source",
    "trust_remote_code": "Model's code, in Run or Fit",
    "against": "Compare › Original",
    "weights_only": "Fit › Measure",
    "schemes": "Fit › Schemes",
    "effort": "Fit › Effort",
    **dict.fromkeys(("gpu", "gpus", "context"), "GPU (w)"),
    "base": "Fit › My groups",
    **dict.fromkeys(("data", "samples", "sequence_length", "seed"), "Settings › Calibration"),
    **dict.fromkeys(("prompts", "max_new_tokens", "max_kl"), "Settings › Smoke test"),
}
"""Where the app has each option that a problem may name."""
_QUALITY_STYLES = {None: "$foreground-muted", "degraded": "$text-warning", "broken": "$text-error"}


def scheme_colour(scheme: Scheme | None, dark: bool) -> Color:
    if scheme is None:
        return Color.parse("#7f8aa0" if dark else "#6a7386")
    known = scheme.definition
    kind = ("int", scheme.bits, None) if known.block_bytes else (known.type, scheme.bits, scheme.scale_type)
    hue = _HUES.get(kind, (_OTHER_HUE, _OTHER_HUE))[bool(scheme.activations) or known.type == "table"]
    return Color.from_hsl(hue / 360, 0.75, 0.66) if dark else Color.from_hsl(hue / 360, 0.85, 0.34)


def plain(text: str, style: str = "") -> Content:
    return Content.styled(printable(text), style)


def muted(text: str) -> Content:
    return plain(text, "$foreground-muted")


def cell(text: str, width: int, style: str = "") -> Content:
    """Exactly `width` columns."""
    return Content.styled(one_line(text), style).truncate(width, ellipsis=True, pad=True)


def lines(parts: Iterable[Content]) -> Content:
    return Content("\n").join(parts)


def dotted(parts: Iterable[Content]) -> Content:
    return muted(" · ").join(filter(None, parts))


def invitation(markup: str) -> Content:
    """An empty pane's advice. `markup` is the app's own, with each key in `[b]`."""
    return Content.from_markup(
        markup.replace("[b]", "[b $text-accent]").replace("[/b]", "[/]")
    ).stylize_before("$foreground-muted")


def marked(severity: Severity, message: str) -> Content:
    mark, style = _SEVERITIES[severity]
    return Content.assemble(
        (f"{mark} ", f"bold {style}"), plain(message, style if severity == "note" else "")
    )


def worded(notice: Problem | Note) -> str:
    return pointing_to(_CONTROLS, notice.message, notice.options)


def error_text(error: MqtuiError) -> str:
    return "\n".join(map(worded, error.problems))


@contextmanager
def notifying_errors(widget: Widget, title: str = "") -> Iterator[None]:
    """Show an expected failure as a notification, and skip the rest of the block."""
    try:
        yield
    except (MqtuiError, OSError) as error:
        failure = from_os_error(error) if isinstance(error, OSError) else error
        widget.notify(error_text(failure), title=title, severity="error")


def problem_line(notice: Problem | Note) -> Content:
    return marked(notice.severity, worded(notice))


def problem_lines(problems: Iterable[Problem]) -> Content:
    return lines(map(problem_line, problems))


def first_problem(problems: Sequence[Problem]) -> Iterator[Content]:
    """For a dialog, which has no room for them all."""
    if problems:
        rest = f" Problems (5) will list {len(problems) - 1} more." if problems[1:] else ""
        yield problem_line(problems[0]) + muted(rest)


def log_line(event: Stage | Note) -> Content:
    return problem_line(event) if isinstance(event, Note) else muted(event.message)


def tab_title(tab: str, label: str, is_current: bool) -> Content:
    """A click on it runs the screen's `tab` action."""
    style = "b" if is_current else "not b $foreground-muted"
    return Content.from_markup(f"[@click=screen.tab('{tab}')][{style}]{label}")


def chosen_verdicts(plan: Plan) -> list[Verdict]:
    return [plan.verdicts[runtime] for runtime in plan.preset.runtimes]


def verdict_marks(plan: Plan) -> Content:
    return dotted(plain(f"{own.runtime} {own.mark}", f"$text-{own.tone}") for own in chosen_verdicts(plan))


def verdict_line(verdict: Verdict) -> Content:
    """The verdict in full: what it rests on, and the release and the GPUs that it needs."""
    facts = [f"{verdict.runtime} {verdict.version}: {verdict.text}."]
    if verdict.tone != "error":
        needs = {
            "Minimum version": verdict.min_version,
            "Minimum GPU": verdict.least_gpu,
            "Full speed from": verdict.native_gpu != verdict.least_gpu and verdict.native_gpu,
            "MTP draft": verdict.draft and verdict.draft.text,
        }
        facts += [f"{words}: {need}." for words, need in needs.items() if need]
    return Content.assemble((f"{verdict.mark} ", f"bold $text-{verdict.tone}"), plain(" ".join(facts)))


def size_change(before: int, after: int) -> str:
    """`16.1 → 5.4 GB`, with the unit once where both have the same."""
    old, new = size_text(before), size_text(after)
    if old == new:
        return new
    return f"{old.split()[0] if old.split()[1] == new.split()[1] else old} → {new}"


def bits_text(quantized: float | None, overall: float | None) -> str:
    """The quantized weights' own bits, then the average with those that stay as they are."""
    texts = list(dict.fromkeys(f"{bits:.2f}" for bits in (quantized, overall) if bits))
    return f"{texts[0]} bits" + "".join(f" ({text} overall)" for text in texts[1:]) if texts else ""


def total_change(plan: Plan) -> str:
    """The files' sizes. A large model's headers take long to lay out and are too small to show."""
    before = plan.checkpoint.size_bytes
    if plan.checkpoint.source_problems:
        return size_text(before)
    return size_change(before, plan.size_bytes if before < _LARGE_BYTES else plan.tensor_bytes)


def totals(plan: Plan, in_full: bool = True) -> Content:
    quantized = plan.quantized_bits_per_weight
    bits = bits_text(quantized, plan.bits_per_weight if in_full or not quantized else None)
    return dotted([plain(total_change(plan), "bold"), plain(bits)])


def target_label(group: Group) -> str:
    """The scheme and the method. A group size that the plan has yet to choose is left out."""
    scheme = group.target()
    if scheme is None:
        return "keep" if group.format == "keep" else "BF16"
    is_open = scheme.is_integer and scheme.group_size and not (group.scheme or group.group_size)
    label = scheme.label.replace(f" g{scheme.group_size}", "") if is_open else scheme.label
    return f"{label} {' + '.join(filter(None, (group.transform, group.method)))}"


def selection_label(group: Group) -> str:
    return ", ".join(selector.removeprefix("*.") for selector in group.select) + (
        f" in {group.layers}" if group.layers else ""
    )


def group_label(preset: Preset, index: int) -> str:
    """The group's number, and its name or else the last part of its first selector."""
    group = preset.groups[index]
    first = group.select[0]
    ending = first if first in ROLES else first.rstrip(".*$").rpartition(".")[2]
    return f"{index + 1} {group.name or ending}"


def recipe_text(preset: Preset) -> str:
    def part(group: Group) -> str:
        is_regex = any(selector.startswith(REGEX_PREFIX) for selector in group.select)
        return group.name if group.name and is_regex else selection_label(group)

    groups = [f"{part(group)}: {target_label(group)}" for group in preset.groups]
    if len(groups) > _MOST_GROUPS_NAMED:
        formats = dict.fromkeys(scheme.format for group in preset.groups if (scheme := group.target()))
        methods = dict.fromkeys(group.method for group in preset.groups if group.target())
        groups = [f"{len(groups)} groups: {' '.join(['/'.join(formats), '/'.join(methods)])}"]
    return "; ".join([*groups, *(["FP8 KV cache"] if preset.kv_cache else [])])


def quality_style(figures: Figures) -> str:
    return _QUALITY_STYLES.get(figures.quality, "$text-success")


def quality_text(outcome: Outcome) -> Content:
    """Such as `good · KL 0.0621`."""
    text = " · ".join(filter(None, (outcome.quality, outcome.figure))) or "quality not measured"
    return plain(text, quality_style(outcome))


def outcome_lines(outcome: Outcome) -> Iterator[Content]:
    """What a result is, whether it is good and why, and what to do if it is not."""
    bits = bits_text(outcome.quantized_bits_per_weight, outcome.bits_per_weight)
    yield dotted(map(plain, (size_text(outcome.size_bytes), outcome.schemes_text, bits)))
    yield plain(outcome.assessment or "Its quality was not measured.", quality_style(outcome))
    if outcome.kl is not None:
        yield muted(KL_MEANING)
    if outcome.next_step:
        yield plain(outcome.next_step, "bold")
