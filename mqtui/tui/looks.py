"""Themes, colours and the small pieces of text that several screens share.

Names, paths and messages reach the screen only as `Content` or `Text` made here or from `printable`,
never as strings, which Textual would read as markup.
"""

from collections.abc import Iterable, Iterator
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
from mqtui.preset.selectors import ROLES
from mqtui.runtimes.verdicts import Verdict
from mqtui.text import one_line, printable, size_text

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
# The second hue is for quantized inputs.
_HUES = {
    ("int", 4, None): (36, 16),
    ("float", 4, "e4m3"): (330, 350),
    ("float", 4, "e8m0"): (285, 305),
    ("int", 8, None): (150, 175),
    ("float", 8, None): (200, 220),
    ("float", 8, "e8m0"): (255, 255),
}
_OTHER_HUE = 70
HEAT = Gradient.from_colors("#27457a", "#2f8f9d", "#e0c35a", "#ef8a3c", "#e0405a")

_SEVERITIES = {
    "error": ("✗", "$text-error"),
    "warning": ("!", "$text-warning"),
    "note": ("·", "$foreground-muted"),
}
_CONTROLS = {
    "output": "Run › Output",
    "device": "Run › Device",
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
_STATUSES = {"loads": ("✓", "$text-success"), "unknown": ("?", "$text-warning")}


def scheme_colour(scheme: Scheme | None, dark: bool) -> Color:
    if scheme is None:
        return Color.parse("#7f8aa0" if dark else "#6a7386")
    kind = scheme.definition.type, scheme.bits, scheme.scale_type
    hue = _HUES.get(kind, (_OTHER_HUE, _OTHER_HUE))[bool(scheme.activations)]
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


def log_line(event: Stage | Note) -> Content:
    return problem_line(event) if isinstance(event, Note) else muted(event.message)


def tab_title(tab: str, label: str, is_current: bool) -> Content:
    """A click on it runs the screen's `tab` action."""
    style = "b" if is_current else "not b $foreground-muted"
    return Content.from_markup(f"[@click=screen.tab('{tab}')][{style}]{label}")


def verdict_mark(plan: Plan, runtime: str) -> Content:
    mark, style = _STATUSES.get(plan.verdicts[runtime].status, ("✗", "$text-error"))
    return plain(f"{runtime} {mark}", style)


def verdict_line(verdict: Verdict) -> Content:
    """The verdict in full: what it rests on, and the GPUs that it needs."""
    mark, style = _STATUSES.get(verdict.status, ("✗", "$text-error"))
    facts = [f"{verdict.runtime} {verdict.version}: {verdict.status} ({verdict.basis})"]
    if verdict.status in _STATUSES:
        needs = {"from": verdict.least_gpu, "native speed from": verdict.native_gpu}
        facts += [f"{words} {gpu}" for words, gpu in needs.items() if gpu]
    return Content.assemble((f"{mark} ", f"bold {style}"), muted(", ".join(facts)))


def size_change(before: int, after: int) -> str:
    """`16.1 → 5.4 GB`, with the unit once where both have the same."""
    old, new = size_text(before), size_text(after)
    if old == new:
        return new
    return f"{old.split()[0] if old.split()[1] == new.split()[1] else old} → {new}"


def totals(plan: Plan) -> Content:
    change = size_change(sum(entry.source_bytes for entry in plan.entries), plan.tensor_bytes)
    return dotted([plain(change, "bold"), plain(f"{plan.bits_per_weight:.2f} bits")])


def target_label(group: Group) -> str:
    scheme = group.target()
    if scheme is None:
        return "keep" if group.format == "keep" else "BF16"
    return " ".join(
        filter(None, (scheme.label, group.transform, None if group.method == "mse" else group.method))
    )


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
    groups = (f"{selection_label(group)}: {target_label(group)}" for group in preset.groups)
    return "; ".join([*groups, *(["FP8 KV cache"] if preset.kv_cache else [])])


def outcome_text(outcome: Outcome) -> str:
    """The bits per weight and the quality figures, as one line."""
    facts = [] if outcome.bits_per_weight is None else [f"{outcome.bits_per_weight:.2f} bits"]
    interval = f" ({outcome.kl_low:.4f}–{outcome.kl_high:.4f})" if outcome.kl_high else ""
    facts.append(outcome.figure + interval or "no quality measured")
    if outcome.top1_agreement is not None:
        facts.append(f"top-1 {outcome.top1_agreement:.0%} of {outcome.tokens or 0:,} tokens")
    return " · ".join(facts)
