from pathlib import Path

import pytest

from olympus_obs.sweep.names import settable_names

OPTIONS = """
import argparse
parser = argparse.ArgumentParser()
parser.add_argument("-b", "--batch-size", dest="batch")
parser.add_argument("--amp", action=argparse.BooleanOptionalAction)
parser.set_defaults(depth=2)
"""


def test_an_unknown_name_is_refused_before_any_trial(real):
    Path("options.py").write_text(OPTIONS)
    real.script("import torch, options\nLR = 0.1\nconfig = {'width': 8}")
    line = real.refusal("--vary lr=1,2 --vary batch-size=1 --set config.width=4 --set no-amp=true")
    assert line.endswith(
        "--vary or --set lr: the script has no such parameter. "
        "It has LR, amp, b, batch, batch_size, config.width, depth, no_amp."
    )
    assert not Path("s").exists()


@pytest.mark.parametrize(
    "line",
    [
        "import hydra",
        "from transformers import HfArgumentParser",
        "for name in names: parser.add_argument(f'--{name}')",
        "parser.add_argument(*flags)",
        "parser.set_defaults(**defaults)",
        "add = parser.add_argument",
        "sys.path.append('..')",
        "import importlib",
        "exec(text)",
        "def broken(",
    ],
)
def test_names_that_only_a_run_can_tell_are_left_to_it(tmp_path, line):
    (tmp_path / "tools").mkdir()
    (tmp_path / "tools/options.py").write_text(line)
    (tmp_path / "train.py").write_text("def main():\n    from tools import options")
    assert settable_names(tmp_path / "train.py") is None
