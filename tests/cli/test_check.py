import textwrap

import pytest

from graphsafe.cli import run

HEAD = """
    import os, sys, torch
    from graphsafe import graphed

    @graphed
    def fine(x):
        return x * 2

    torch.set_grad_enabled(False)
    x = torch.ones(2, device=sys.argv[1])
    for _ in range(3):
        fine(x)
"""


@pytest.fixture
def check(tmp_path, capsys):
    def check(body, *arguments, encoding="utf-8"):
        script = tmp_path / "script.py"
        script.write_text(textwrap.dedent(HEAD + body), encoding=encoding)
        return run(["check", str(script), *arguments]), *capsys.readouterr()

    return check


def test_a_clean_script_passes_and_gets_its_own_arguments_and_folder(check, device, tmp_path):
    (tmp_path / "beside_the_script.py").write_text("WORD = 'found'")
    body = """
    import beside_the_script
    print(beside_the_script.WORD, sys.argv[2:], __name__)
    sys.exit(0)
    """
    status, out, _ = check(body, device, "--help", "-x", encoding="utf-8-sig")
    assert status == 0
    assert "found ['--help', '-x'] __main__" in out
    assert "fine: 3 calls, 2 replayed" in out
    assert out.endswith("1 graphed function, 2 replays verified, 0 hazards\n")


def test_hazards_are_reported_by_function_and_the_script_gets_eager_results(check, device, monkeypatch):
    monkeypatch.setenv("GRAPHSAFE_TEST_HIDDEN", "1")
    body = """
    @graphed
    def reads(x):
        return x * x.sum().item()

    @graphed
    def stale(x):
        return x * hidden.value

    from graphsafe.runtime import Opaque
    hidden = Opaque()
    for hidden.value in (1, 1, 1, 5):
        print(stale(reads(x))[0].item(), end=" ")
    """
    status, out, _ = check(body, device)
    assert (status, out[:17]) == (1, "2.0 2.0 2.0 10.0 ")
    assert "script.py:16: item() reads" in out
    assert "script.py:20: the replay is not the eager call" in out
    assert "3 graphed functions" in out


def test_the_report_waits_for_the_scripts_threads(check):
    body = """
    import concurrent.futures, threading
    concurrent.futures.ThreadPoolExecutor().submit(print, os.path.isabs(__file__)).result()
    threading.Timer(0.2, graphed(torch.Tensor.tolist), [x]).start()
    """
    status, out, _ = check(body, "cpu")
    assert (status, out[:4], "2 graphed functions" in out) == (1, "True", True)


def test_a_script_that_fails_still_gets_its_report(check):
    status, out, err = check("\n    {}['mine']", "cpu")
    assert (status, "fine: 3 calls" in out, "KeyError: 'mine'" in err, "runpy" in err) == (
        1,
        True,
        True,
        False,
    )


@pytest.mark.parametrize("content", [None, b"def (", b"\x00\x01"])
def test_what_is_no_script_is_refused(tmp_path, capsys, content):
    if content:
        (tmp_path / "x.py").write_bytes(content)
    assert run(["check", str(tmp_path / "x.py")]) == 2
    assert capsys.readouterr().err.count("\n") == 1


@pytest.mark.parametrize("option_first", [True, False])
def test_html_draws_every_function_with_the_plan_that_was_verified(
    tmp_path, monkeypatch, device, option_first
):
    monkeypatch.chdir(tmp_path)
    body = """
    branches, reads = graphed(lambda x: x.sin() + x.cos()), graphed(lambda x: x.sum().item())
    for _ in range(3):
        branches(x), reads(x)
    assert branches.stats().streams == 2
    os.chdir(os.sep)
    """
    (tmp_path / "script.py").write_text(textwrap.dedent(HEAD + body))
    words = ["--html", "page.html", "script.py"] if option_first else ["script.py", "--html", "page.html"]
    assert run(["check", *words, device]) == 1
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert (page.count("<h1>"), "3 operations on 2 streams" in page, "[H1]" in page) == (3, True, True)


@pytest.mark.parametrize("page", ["missing/page.html", ".", "script.py", "script.py/page.html"])
def test_a_page_that_cannot_be_written_is_refused_before_the_script_runs(tmp_path, monkeypatch, capsys, page):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "script.py").write_text("print('ran')")
    assert run(["check", "--html", page, "script.py"]) == 2
    out, error = capsys.readouterr()
    assert (out, page in error, (tmp_path / "script.py").read_text()) == ("", True, "print('ran')")
