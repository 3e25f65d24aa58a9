import pytest

from wsi_features.api.progress import ProgressLog
from wsi_features.engine.events import Advanced, Note, Outcome, Planned, Step

EVENTS = [
    Planned({"a": 1, "\x1b]0;b": 1}, ("encoder",)),
    Advanced("\x1b]0;b", 5, 10, 5),
    Advanced("a", 5, 10, 5),
    Outcome("a", "encoder", "failed", reason="It is torn.", remedy="Copy it again."),
    Note("Look.", warning=True),
    Note("Look.", warning=True),
    Planned({"c": 1}, ("encoder",)),
    Advanced("c", 5, 10, 5),
    Outcome("c", "encoder", "done"),
]


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE"):
        monkeypatch.delenv(name, raising=False)


def follow(events):
    with ProgressLog() as log:
        for event in events:
            log(event)
    return log


def test_a_script_gets_the_log_and_no_bar(capsys, caplog):
    log = follow(EVENTS)
    assert log.warnings == ["Look."]
    assert caplog.messages == ["a failed: It is torn. Copy it again.", "Look."]
    assert capsys.readouterr() == ("", "")


def test_a_terminal_gets_bars_that_no_slides_name_can_steer(monkeypatch, capsys):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    follow(EVENTS)
    screen = capsys.readouterr().err
    assert "1/1 slides" in screen
    assert "5/10 patches" in screen
    assert "\x1b]" not in screen


def test_a_notebook_gets_one_line_that_is_redrawn(monkeypatch, capsys):
    monkeypatch.setattr("rich.console._is_jupyter", lambda: True)
    follow([*EVENTS, Step("training", 3, 4)])
    screen = capsys.readouterr().err
    last_drawn = screen.split("\r")[-1]
    assert "training" in last_drawn
    assert "75%" in last_drawn
    assert screen.count("\n") == 1


def test_a_notebook_gets_no_bar_where_there_is_no_work(monkeypatch, capsys):
    monkeypatch.setattr("rich.console._is_jupyter", lambda: True)
    follow([])
    assert capsys.readouterr().err == ""
