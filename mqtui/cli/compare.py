"""Compare quantized checkpoints by how closely each follows the original.

mqtui compare name-int4 name-int8 org/name-FP8 --against org/name --report report.html
mqtui compare name-int4 name-int5 --data chats.jsonl --tokens 50000 --tasks arc_easy
mqtui compare name-int4 --data chats.jsonl --max-kl 0.1
mqtui compare org/name-GGUF/name-Q4_K_M.gguf org/name-GGUF/name-IQ4_XS.gguf --against org/name
"""

import argparse

from rich.text import Text

from mqtui.cli.console import print_json, print_line, print_table, progress_display, results
from mqtui.cli.smoke import SOURCE_HELP, add_device_arguments
from mqtui.comparison import wording
from mqtui.comparison.options import DEFAULT_TOKENS, data_file, task_file
from mqtui.comparison.result import Candidate, Comparison, Passage
from mqtui.errors import JobError
from mqtui.preset.model import expand
from mqtui.text import one_line

_PASSAGES = 2
_HEAT_STYLES = ("", "yellow", "bold red", "bold reverse red")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("candidates", nargs="+", metavar="SOURCE", help=SOURCE_HELP)
    add("--against", metavar="SOURCE", help="the original; default: the one in the candidates' manifests")
    add(
        "--data",
        action="append",
        default=[],
        metavar="FILE",
        help="a file or folder of text or chats, or a Hub data set; may be repeated",
    )
    add("--tokens", type=int, metavar="N", help=f"how many tokens to score; default: up to {DEFAULT_TOKENS}")
    add("--sequence-length", type=int, metavar="N", help="default: up to 512 for text, 4096 for chats")
    add(
        "--dtype",
        choices=("fp32", "model"),
        default="fp32",
        help="the precision to compute in; default: fp32",
    )
    add(
        "--prompt",
        action="append",
        dest="prompts",
        metavar="TEXT",
        help="a prompt to answer; may be repeated; default: three of the chats in --data",
    )
    add("--max-new-tokens", type=int, default=32, metavar="N", help="the longest answer; 0 for no answers")
    add("--max-kl", type=float, metavar="KL", help="exit 1 if a candidate's KL is above this")
    add(
        "--tasks",
        action="extend",
        nargs="+",
        default=[],
        metavar="TASK",
        help="lm-evaluation-harness tasks, by name or as YAML files",
    )
    add("--task-limit", type=int, metavar="N", help="how many questions of each task; default: all")
    add(
        "--report",
        dest="reports",
        type=expand,
        action="append",
        default=[],
        metavar="FILE",
        help="write a .html or .md report; may be repeated",
    )
    add_device_arguments(parser)


def execute(arguments: argparse.Namespace) -> int:
    from mqtui.jobs.compare import CompareRequest

    data = [str(data_file(name) or name) for name in arguments.data]
    tasks = [str(task_file(name) or name) for names in arguments.tasks for name in _listed(names)]
    request = CompareRequest.model_validate(vars(arguments) | {"data": data, "tasks": tasks})
    try:
        with progress_display() as emit:
            result = request.run(emit)
    except JobError as error:
        if error.code == "kl-too-high" and not arguments.json:
            _print_comparison(Comparison.model_validate(error.result))
        raise
    if arguments.json:
        print_json(result.model_dump())
    else:
        _print_comparison(result)
    return 0


def _listed(names: str) -> list[str]:
    return [names] if expand(names).is_file() else list(filter(None, map(str.strip, names.split(","))))


def _print_comparison(comparison: Comparison) -> None:
    """The details first, so that the figures to choose by are what stays on the screen."""
    for prompt, answers in wording.answers(comparison, comparison.ranked).items():
        print_table(("Answer of", f" {one_line(prompt)}"), [(name, f" {answer}") for name, answer in answers])
    for candidate in comparison.ranked:
        if candidate.error:
            _print_details(comparison, candidate)
    tables = wording.recipes(comparison), wording.by_kind(comparison), wording.task_scores(comparison)
    for table in filter(None, tables):
        print_table([one_line(heading) for heading in table.headings], table.rows)
    print_line(wording.basis(comparison), "bold")
    print_table(*wording.overview(comparison))
    for verdict in (*wording.verdicts(comparison), *wording.assessments(comparison)):
        print_line(verdict)
    for path in comparison.reports:
        print_line(f"Report: {path}")


def _print_details(comparison: Comparison, candidate: Candidate) -> None:
    print_line(f"Where {candidate.name} hurts", "bold")
    for passage in candidate.passages[:_PASSAGES]:
        print_line(f"  {wording.passage_caption(comparison, passage)}", "dim")
        results().print(Text("    ") + _marked(passage), soft_wrap=True)
    for repair in candidate.repairs[:1]:
        print_line(f"  {wording.repair_text(repair)} Put this last in its preset:")
        for line in wording.repair_toml(repair).split("\n"):
            print_line(f"    {line}")
    print()


def _marked(passage: Passage) -> Text:
    """The worst token is in brackets too, since a log has no colours."""
    text = Text()
    for piece in passage.pieces:
        shown = one_line(piece.text.replace("\n", "↵"))
        style = _HEAT_STYLES[wording.heat(passage, piece.error)]
        text.append(f"⟦{shown}⟧" if piece.error == passage.error else shown, style)
    return text
