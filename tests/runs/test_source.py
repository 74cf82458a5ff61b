"""`origin` in `run.json`, and `source/`. All secrets here are made up."""

import importlib
import importlib.metadata
import json
import subprocess
import sys
from pathlib import Path

import pytest

import olympus_obs as oo
from olympus_obs.runs import origin, source
from olympus_obs.runs.info import read_info
from tests.support import python

SECRET = "Vb7Kq2Xz9Lm4Tp8Wn3Rd"


def lay_out(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(text.encode())


def copies(folder):
    paths = (path for path in Path(folder).rglob("*") if path.is_file())
    found = {path.relative_to(folder).as_posix(): path.read_bytes().decode() for path in paths}
    return {name: text for name, text in found.items() if not name.startswith("tests/")}


def git(*arguments):
    command = ["git", "-c", "user.name=a", "-c", "user.email=a@a.invalid", *arguments]
    return subprocess.check_output(command, text=True).strip()


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield
    sys.modules.pop("net", None)


SCRIPT = f"""
import os, sys
sys.path += [os.path.abspath("../lib"), os.path.abspath("env/lib/site-packages")]
import olympus_obs as oo, yaml, parts.net, far.away, installed
K = "{SECRET}"
os.chdir("..")
logger = oo.Logger("run")
obs = oo.ObserverList(logger, parameters=dict(api_key=K))
open("project/parts/net.py", "w").write("edited")
for _ in obs.steps(1):
    import late, tabulate
"""


def test_a_logger_keeps_the_origin_and_the_source_of_a_plain_script(tmp_path, monkeypatch):
    lay_out({"lib/far/away.py": "far = 1", "project/train.py": SCRIPT})
    monkeypatch.chdir("project")
    kept = {"parts/net.py": "width = 1\r\n", "late.py": "late = 1", "a.yaml": "lr: 1"}
    others = {"env/lib/site-packages/installed.py": "", "unused.py": "", "b.json": "[1]"}
    lay_out(kept | others | {"c.json": '{"x": [1]}', "d.json": '{"password": "abc"}'})
    git("init", "-q"), git("add", "."), git("commit", "-qm", "a")
    words = ["train.py", "--net=a.yaml", "b.json", "--data", "c.json", "d.json", "--token"]
    python(*words, "abc", cwd=Path.cwd())
    assert copies("../run/source") == kept | {
        "train.py": SCRIPT.replace(SECRET, "***"),
        "far/away.py": "far = 1",
        "d.json": '{"password": "***"}',
    }
    info = read_info(tmp_path / "run")
    files, found = info["source"]["files"], info["origin"]
    assert [name for name, entry in files.items() if entry["masked"]] == ["train.py", "d.json"]
    assert (found["command"], found["cwd"]) == ([*words, "***"], str(Path.cwd()))
    assert found["git"] == {"commit": git("rev-parse", "HEAD"), "dirty": True}
    assert {"torch", "pyyaml", "tabulate"} <= found["packages"].keys() - {"optuna"}
    assert "optuna" not in found["packages"] and found["devices"] == ["cpu"]
    del found["packages"]["olympus-obs"]
    assert found["packages"] == {n: importlib.metadata.version(n) for n in found["packages"]}


@pytest.mark.parametrize("words", [["-"], ["-c"], ["-m", "tool", "-x"]])
def test_other_ways_to_start_python(words, monkeypatch):
    code = "from olympus_obs.runs import origin, source; import net, json\n"
    code += "print(json.dumps([origin.origin(), list(source.source_files())]))"
    lay_out({"tool/__main__.py": code, "net.py": ""})
    monkeypatch.setenv("PYTHONPATH", str(Path(oo.__file__).parents[1]))
    monkeypatch.setenv("PATH", "")  # No git.
    words = [*words, code] if words == ["-c"] else words
    output = subprocess.check_output([sys.executable, *words], input=code, text=True)
    found, names = json.loads(output)
    assert (found["command"], found["git"]) == (words, None)
    assert names == ["tool/__main__.py"] * ("-m" in words) + ["net.py"]


def test_only_untracked_source_makes_a_repository_dirty():
    lay_out({"train.py": "", "new.py": "", "notes.txt": ""})
    git("init", "-q"), git("add", "train.py"), git("commit", "-qm", "a")
    for script in ("train.py", "new.py"):
        with source.launched([script], Path(script), None):
            assert origin.origin()["git"]["dirty"] == (script == "new.py")


def test_a_resume_records_an_edit_and_keeps_the_earlier_source():
    state = None
    texts = ["a = 1\npw = 'x'\n", "a = 1\r\npw = 'y'\r\n", "a = 2\n"]
    for epochs, text in enumerate(texts, 1):
        lay_out({"net.py": text, "train.py": "on the disk"})
        sys.modules.pop("net", None)
        with source.launched(["train.py", str(epochs // 3)], Path("train.py"), b"as loaded"):
            importlib.import_module("net")
            lay_out({"net.py": "edited after its import"})
            obs = oo.ObserverList(oo.Logger("run"))
            if state:
                obs.load_state_dict(state)
            list(obs.epochs(epochs))
            state = obs.state_dict()
    info = read_info(Path("run"))
    same, edited = info["resumes"]
    assert same.keys() == {"global_step", "changed", "replay"}
    assert (edited["edited"], edited["origin"]) == (["net.py"], {"command": ["train.py", "1"]})
    assert copies("run/source") == {"train.py": "as loaded", "net.py": texts[2]}
    assert copies(f"run/{edited['earlier_source']}")["net.py"] == "a = 1\npw = '***'\n"
    assert info["origin"]["command"] == ["train.py", "0"]


def test_an_edit_is_seen_in_a_module_that_is_not_imported_yet_and_in_another_script():
    lay_out({"net.py": "a = 1", "train.py": "b = 1", "other.py": "b = 2"})
    with source.launched(["train.py"], Path("train.py"), None):
        importlib.import_module("net")
        saved = source.fingerprint()
        del sys.modules["net"]
        assert source.edited_since(saved) == []
    lay_out({"net.py": "a = 2"})
    with source.launched(["other.py"], Path("other.py"), None):
        assert source.edited_since(saved) == ["other.py", "net.py"]


def test_a_file_past_the_limit_is_named():
    lay_out({"net.py": "#" * (source.MAX_FILE_BYTES + 1), "train.py": "pass"})
    with source.launched(["train.py"], Path("train.py"), None):
        importlib.import_module("net")
        with pytest.warns(oo.ObserverWarning, match="1 MB a file.*lacks net.py") as caught:
            list(oo.ObserverList(oo.Logger("run")).steps(1))
    assert (len(caught), read_info(Path("run"))["source"]["left_out"]) == (1, ["net.py"])
    assert copies("run/source") == {"train.py": "pass"}
