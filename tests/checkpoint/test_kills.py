from tests.support import ROOT, python

# One process for both modes, since its imports take longer than the kills.
BOTH = "import kills; kills.main(['--kills=4']); kills.main(['--kills=4', '--background'])"


def test_real_processes_killed_at_random_moments():
    printed = python("-c", BOTH, cwd=ROOT / "benchmarks").stdout
    assert printed.count("4 of 4 resumed runs equal") == 2, printed
