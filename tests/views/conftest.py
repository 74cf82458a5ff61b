import pytest

from olympus_obs.cli.main import main
from olympus_obs.views import console
from tests.views.sample_runs import write_pair


@pytest.fixture
def cli(capsys):
    """Runs the command in this process, and checks its exit status."""

    def run(*arguments, status=0):
        try:
            found = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            found = stop.code
        outcome = capsys.readouterr()
        assert found == status, outcome
        return outcome

    return run


@pytest.fixture
def refusal(cli):
    """The one line with which the command refuses its arguments."""

    def run(*arguments):
        outcome = cli(*arguments, status=2)
        assert outcome.out == ""
        (line,) = outcome.err.splitlines()
        return line

    return run


@pytest.fixture
def runs(tmp_path):
    return write_pair(tmp_path / "runs")


@pytest.fixture
def terminal(monkeypatch):
    """Makes standard output count as a terminal of some size."""

    def pretend(columns, lines=40):
        monkeypatch.setattr(console, "is_terminal", lambda: True)
        monkeypatch.setenv("COLUMNS", str(columns))
        monkeypatch.setenv("LINES", str(lines))
        monkeypatch.delenv("NO_COLOR", raising=False)

    return pretend
