"""`draw`, read as a browser would read it."""

from html.parser import HTMLParser

import pytest
import torch

from graphsafe import InputError, eager, graphed


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text, self.rows = [], "", []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, named := dict(attributes)))
        if named.get("class", "").startswith("row ") or named.get("class") == "row":
            self.rows.append([named["class"], ""])
        self.handle_data(" ")

    def handle_data(self, data):
        self.text += data
        if self.rows:
            self.rows[-1][1] += data


@pytest.fixture
def drawn(tmp_path):
    def drawn(step, *arguments):
        for argument in arguments:
            for _ in range(3):
                step(argument)
        step.draw(tmp_path / "page.html")
        return Page(tmp_path / "page.html")

    return drawn


@eager
def halve(x):
    return x / 2


def function(x):
    if len(x) == 1:
        return x.item()
    long = x.sin().exp().neg()
    short = x.cos()
    return halve(long + short).tanh()


@pytest.mark.parametrize("streams", ["auto", 4])
def test_it_shows_segments_streams_source_lines_the_critical_path_and_fallbacks(drawn, device, streams):
    page = drawn(
        graphed(function, streams=streams), torch.ones(4, device=device), torch.ones(1, device=device)
    )
    for expected in (
        "Segment 1: 5 operations on 2 streams",
        "Segment 2: 1 operation on 1 stream",
        "float32[4]",
    ):
        assert expected in page.text
    assert "The critical path has 4 of 5 launches" in page.text
    assert [(kind, text.split()[1]) for kind, text in page.rows[2:5]] == [
        ("row on-path", "neg"),
        ("row", "cos"),
        ("row on-path", "add.Tensor"),
    ]
    assert f"test_drawing.py:{function.__code__.co_firstlineno + 4} short = x.cos()" in page.rows[3][1]
    assert (page.rows[5][0], "an eager section" in page.rows[5][1]) == ("row host", True)
    assert "reads a tensor's value on the host" in page.text
    assert "return x.item()" in page.text


def test_one_stream_is_drawn_as_one(drawn, device):
    page = drawn(graphed(function, streams=1), torch.ones(4, device=device))
    assert "5 operations on 1 stream" in page.text


def test_it_loads_nothing_and_users_text_stays_text(drawn):
    def hostile(x, note="</code><script>alert(1)</script>"):
        return x.sin() + x.cos() * len('"><img src="x"> é \udc80')

    hostile.__qualname__ = "<script>\udc80"
    step = graphed(hostile)
    for _ in range(2):
        step(torch.ones(2), "<iframe>")
    page = drawn(step)
    assert not {"script", "img", "iframe", "link"} & {tag for tag, _ in page.tags}
    assert all(text in page.text for text in ("<script>", '"><img src="x"> é', "'<iframe>'"))
    assert not [it for _, it in page.tags if "src" in it or not it.get("href", "#").startswith("#")]
    assert "url(" not in page.text


def test_every_one_of_two_thousand_operations_has_a_row_that_the_overview_links_to(drawn):
    def long(x):
        for _ in range(500):
            x = (x.sin() + x.cos()).tanh()
        return x

    page = drawn(graphed(long), torch.ones(2))
    targets, links = ({it[name] for _, it in page.tags if name in it} for name in ("id", "href"))
    assert (len(page.rows), len(links)) == (2000, 2000)
    assert {f"#{it}" for it in targets} == links


def test_a_function_without_graphs_or_with_many_says_so(drawn):
    step = graphed(torch.neg)
    assert "captured at its second call" in drawn(step).text
    assert "10 graphs, of which the latest 8 are shown" in drawn(step, *map(torch.ones, range(1, 11))).text


@pytest.mark.parametrize("path", ["missing/page.html", ".", "a\0b", None])
def test_a_bad_path_is_refused(tmp_path, monkeypatch, path):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=r"cannot write|path of a file"):
        graphed(torch.neg).draw(path)
