import re
import shutil
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

HOSTILE = "<script>alert(1)</script> | **b** [a](b) <img src=x onerror=y> \x1b[2J"
NAME = "<script>x `a|b` \"'&"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def outcome(cli, made, llama, tmp_path, jsonl):
    odd = shutil.copytree(made["int4"], tmp_path / NAME)
    data = jsonl(
        {"text": f"{number}<script><script><script>", "kind": HOSTILE * (number % 2)} for number in range(9)
    )
    reports = "--report", tmp_path / "new/report.html", "--report", tmp_path / "my report.md"
    return cli(
        "compare",
        odd,
        made["int8"],
        "--against",
        llama,
        "--data",
        data,
        "--prompt",
        HOSTILE,
        "--max-new-tokens",
        3,
        *reports,
    )


def test_the_html_is_one_file_in_which_foreign_text_stays_text(outcome, tmp_path):
    html = (tmp_path / "new/report.html").read_text()
    page = Page(html)
    assert not page.tags & {"script", "img", "link", "a"} and not page.attributes & {"src", "href", "onerror"}
    assert {"svg", "circle", "mark"} <= page.tags and "\x1b" not in html + outcome.out
    assert all(
        text in page.text
        for text in (NAME, "<script>alert(1)</script>", "<script><script>", "int8 is better")
    )
    assert str(tmp_path) not in html


def test_the_markdown_has_the_same_table_and_its_plot_beside_it(outcome, tmp_path):
    html = MarkdownIt().enable("table").render((tmp_path / "my report.md").read_text())
    page = Page(html)
    assert not page.tags & {"script", "a", "strong"} and "onerror" not in page.attributes
    assert (
        re.findall('<img src="(.*?)"', html) == ["my%20report.plot.svg"]
        and "<script>alert(1)</script> | **b**" in page.text
    )
    printed = next(line for line in reversed(outcome.out.split("\n")) if line.startswith(NAME))
    assert " ".join(printed.split()) in " ".join(page.text.split())
    plot = ElementTree.parse(tmp_path / "my report.plot.svg")
    int8, int4 = ({key: float(dot.get(key)) for key in ("cx", "cy")} for dot in plot.iterfind("{*}circle"))
    assert int8["cx"] > int4["cx"] and int8["cy"] > int4["cy"]  # larger, and lower on the page
    assert NAME in [text.text for text in plot.iterfind("{*}text")]


def test_only_an_unedited_report_is_replaced(cli, made, llama, tmp_path):
    words = (
        "compare",
        made["int8"],
        "--against",
        llama,
        "--tokens",
        32,
        "--max-new-tokens",
        0,
        "--report",
        (report := tmp_path / "r.md"),
    )
    assert cli(*words).code == cli(*words).code == 0
    report.write_text(edited := "My remarks\n" + report.read_text())
    assert "never replaced" in cli(*words).err and report.read_text() == edited
