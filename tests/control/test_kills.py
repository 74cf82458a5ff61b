import pytest

from tests.support import ROOT, python


@pytest.mark.parametrize("options", [[], ["--background"]])
def test_real_processes_killed_at_random_moments(options):
    done = python(ROOT / "benchmarks/kills.py", "--kills", 6, *options)
    assert done.stdout.startswith("6 of 6")
