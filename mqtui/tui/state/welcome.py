"""What the Groups pane says while the preset has no group."""

from collections import Counter
from pathlib import Path

from textual.content import Content

from mqtui.checkpoint.files import MANIFEST
from mqtui.formats.ggml import GGUF
from mqtui.plan.plan import Plan
from mqtui.text import counted
from mqtui.tui import looks

_START = """\
 Nothing is quantized yet. To start:
 [b]r[/b]  [bold $foreground]{recommended}[/]
 Or decide for yourself:
 [b]w[/b]  see what fits your GPU, or a laptop (GGUF)
 [b]p[/b]  pick a preset
 [b]f[/b]  fit a mix of schemes to a size
 [b]a[/b]  add a group for the highlighted row"""
_TRY = " [b]t[/b]  chat with it\n [b]w[/b]  see whether it fits your machine"
_SHIP = " [b]C[/b]  compare it with the original\n [b]P[/b]  publish it"
_SMALLER = " [b]r[/b]  make it smaller, if that is worthwhile"
_AGAIN = " [b]a[/b]  quantize more of it, or requantize"


def welcome(plan: Plan) -> Content:
    checkpoint, stored = plan.checkpoint, Counter[str]()
    for module_set in checkpoint.module_sets:
        if module_set[0].scheme or module_set[0].is_foreign:
            stored[module_set[0].label] += len(module_set)
    if not (stored or checkpoint.gguf):
        goal = "the best that fits" if plan.serving and plan.serving.gpu else "quantize to 4 bits"
        goal += ", as GGUF" * (plan.preset.container == GGUF)
        return looks.invitation(_START.format(recommended=f"{goal} (recommended)"))
    schemes = ", ".join(f"{counted(count, 'module')} in {label}" for label, count in stored.most_common())
    is_result = checkpoint.source.revision is None and Path(checkpoint.source.name, MANIFEST).is_file()
    keys = [_TRY, *[_SHIP] * is_result]
    if not checkpoint.source_problems:
        keys += [*[_SMALLER] * (not is_result), _AGAIN]
    return looks.lines(
        [looks.plain(f" Quantized: {schemes or 'nothing'}.\n"), looks.invitation("\n".join(keys))]
    )
