import gc
import os
import sys

import pytest

from olympus_obs.cli.main import main


@pytest.fixture
def command(tmp_path, monkeypatch, capfd, small_heap):
    """`olympus-obs` in this process, which has imported torch already: status, output, errors."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def command(*words):
        gc.collect()  # An earlier script's optimizer would count as this one's.
        with monkeypatch.context() as restoring:
            for name in ("__main__", "__mp_main__"):
                restoring.setitem(sys.modules, name, sys.modules["__main__"])
            for name in ("path", "meta_path", "argv"):
                restoring.setattr(sys, name, list(getattr(sys, name)))
            for name in ("excepthook", "stderr"):
                restoring.setattr(sys, name, getattr(sys, name))
            earlier = set(sys.modules)
            try:
                status = main(list(map(str, words)))
            except SystemExit as ending:
                status = ending.code
            finally:
                os.chdir(tmp_path)
                for name in set(sys.modules) - earlier:
                    if str(tmp_path) in str(vars(sys.modules[name]).get("__spec__")):
                        del sys.modules[name]
        return status, *capfd.readouterr()

    return command


@pytest.fixture
def run(command, tmp_path):
    """Runs `text` as a script, into the folder `run`."""

    def run(text, *ours, its=()):
        (tmp_path / "train.py").write_text(text)
        return command("run", "--dir", "run", *ours, "train.py", *its)

    return run
