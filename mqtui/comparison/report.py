"""A comparison as one HTML file, or as Markdown with its plot beside it. Neither holds a local path."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import quote

from xxhash import xxh3_64_hexdigest

from mqtui.atomic import write_atomically
from mqtui.checkpoint.local_paths import cut_paths
from mqtui.comparison import wording
from mqtui.comparison.options import DEFAULT_LABEL
from mqtui.comparison.plot import plot_svg
from mqtui.comparison.result import Candidate, Comparison, Passage
from mqtui.errors import Problem, require_no_errors
from mqtui.text import counted, one_line, printable

_HTML, _MARKDOWN = (".html", ".htm"), (".md", ".markdown")
_MARKDOWN_SIGNS = re.compile(r"[\\`*_\[\]|~#$]")
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})
_LAYERS_LISTED = 5


def check_report_path(path: Path) -> Iterator[Problem]:
    nearest = next(folder for folder in path.absolute().parents if os.path.exists(folder))  # noqa: PTH110
    if path.suffix.lower() not in _HTML + _MARKDOWN:
        cause, remedy = f"{path} is not a kind of report that mqtui writes.", "End the name in .html or .md."
    elif path.is_dir() or not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        cause = f"No report can be written to {path}."
        remedy = "Name a file in a folder that you may write to."
    elif foreign := [file for file in _files(path) if not _is_replaceable(file)]:
        cause = f"{foreign[0]} exists, and is not an unedited report of mqtui's, so it is never replaced."
        remedy = "Move it away, or choose another name."
    else:
        return
    yield Problem("error", cause, remedy, code="report-unusable", where=str(path), options=("reports",))


def write_report(comparison: Comparison, path: Path) -> None:
    require_no_errors(check_report_path(path))
    problems = [{"message": cut_paths(problem["message"])} for problem in comparison.problems]
    comparison, files = comparison.model_copy(update={"problems": problems}), _files(path)
    if path.suffix.lower() in _HTML:
        texts = [html_report(comparison)]
    else:
        texts = [plot_svg(comparison), "\n\n".join(_markdown(comparison, files[0].name))]
    for file, text in zip(files, texts, strict=True):
        content = f"{text}\n\n".encode()
        write_atomically(file, content + _signature(content))


def _files(path: Path) -> list[Path]:
    return [path] if path.suffix.lower() in _HTML else [path.with_suffix(".plot.svg"), path]


def _signature(content: bytes) -> bytes:
    """A comment in HTML, Markdown and SVG alike, by which an unedited report is known."""
    return f"<!-- mqtui {xxh3_64_hexdigest(content)} -->\n".encode()


def _is_replaceable(file: Path) -> bool:
    stored = file.read_bytes() if file.is_file() else b""
    content = stored[: -len(_signature(b""))]
    return not stored or stored == content + _signature(content)


def html_report(comparison: Comparison) -> str:
    from jinja2 import Environment, PackageLoader, StrictUndefined

    templates = Environment(
        loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    page = templates.get_template("report.html")
    return printable(page.render(comparison=comparison, wording=wording, plot=plot_svg(comparison)))


def card_section(comparison: Comparison, candidate: Candidate) -> str:
    """One candidate's figures in Markdown. It is published, so it never quotes or names the user's text."""
    original = comparison.original.model_copy(update={"name": "Base model"})
    own = candidate.model_copy(update={"name": "This model"})
    alone = comparison.model_copy(update={"original": original, "candidates": [own]})
    text = "mqtui's bundled text" if comparison.data == [DEFAULT_LABEL] else "text that the publisher chose"
    flattered = " It overlaps the calibration data, which flatters the result." * bool(
        own.seen_in_calibration
    )
    basis = f"Measured by `mqtui compare` on {counted(comparison.tokens, 'token')} of {text}.{flattered}"
    tables = filter(None, (wording.overview(alone), wording.task_scores(alone)))
    return "\n\n".join(
        ["## Comparison", basis, *(_table(own).replace("Candidate", "Model", 1) for own in tables)]
    )


def _markdown(comparison: Comparison, plot_file: str) -> Iterator[str]:
    yield f"# Candidates for {_escaped(comparison.original.name)}"
    yield _escaped(wording.basis(comparison))
    yield _table(wording.overview(comparison))
    warnings = [f"Warning: {problem['message']}" for problem in comparison.problems]
    if findings := [*wording.verdicts(comparison), *wording.assessments(comparison), *warnings]:
        yield "\n".join(f"- {_escaped(finding)}" for finding in findings)
    yield f"![{comparison.measure.error} against size]({quote(os.fsencode(plot_file))})"
    for title, table in (
        ("Recipes", wording.recipes(comparison)),
        ("By kind of text", wording.by_kind(comparison)),
        ("Tasks", wording.task_scores(comparison)),
    ):
        if table:
            yield from (f"## {title}", _table(table))
    if answers := wording.answers(comparison, comparison.ranked):
        yield "## Answers"
        for prompt, given in answers.items():
            yield _table(wording.Table(["Model", f" {prompt}"], [list(answer) for answer in given]))
    for candidate in comparison.ranked:
        if candidate.error:
            yield from _markdown_details(comparison, candidate)


def _markdown_details(comparison: Comparison, candidate: Candidate) -> Iterator[str]:
    yield f"## Where {_escaped(candidate.name)} hurts"
    for passage in candidate.passages:
        yield f"*{_escaped(wording.passage_caption(comparison, passage))}*"
        yield f"> {_marked(passage)}"
    if worst := sorted(candidate.layers, key=lambda layer: -layer.error)[:_LAYERS_LISTED]:
        rows = [
            [layer.name, f"{layer.error:.2%}", f"{layer.share:.0%}", ", ".join(layer.schemes)]
            for layer in worst
        ]
        yield _table(wording.Table(["Worst layers", ">Relative error", ">Share", "Stored as"], rows))
    for repair in candidate.repairs[:1]:
        yield f"{_escaped(wording.repair_text(repair))} Put this last in its preset:"
        yield f"```toml\n{wording.repair_toml(repair)}\n```"


def _marked(passage: Passage) -> str:
    """In tags, since Markdown's own bold does not open inside a word or before a space."""
    return "…" + "".join(
        f"<b>{_escaped(piece.text)}</b>" if wording.heat(passage, piece.error) > 1 else _escaped(piece.text)
        for piece in passage.pieces
    )


def _table(table: wording.Table) -> str:
    rows = [[heading.removeprefix(">") for heading in table.headings], *table.rows]
    lines = [" | ".join(map(_escaped, row)) for row in rows]
    lines.insert(1, " | ".join("--:" if heading.startswith(">") else "---" for heading in table.headings))
    return "\n".join(f"| {line} |" for line in lines)


def _escaped(text: str) -> str:
    return _MARKDOWN_SIGNS.sub(r"\\\g<0>", one_line(text.replace("\n", "↵")).translate(_ENTITIES))
