import json
import math
import subprocess
import sys
import warnings
from dataclasses import dataclass, field
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import OmegaConf
from omegaconf.errors import ReadonlyConfigError

import olympus_obs as oo

YAML = "lr: 1e-3\nname: café\nobservers:\n  - type: Loss\n  - {type: TimeLimit, seconds: 5}\n"
CLEAN = {
    "lr": 0.001,
    "name": "café",
    "observers": [{"type": "Loss"}, {"type": "TimeLimit", "seconds": 5}],
}
JSON = json.dumps(CLEAN, indent="\t", ensure_ascii=False).replace("0.001", "1e-3")


@pytest.fixture
def load(tmp_path):
    def load(text, *overrides, name="run.yaml", defaults=None):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return OmegaConf.to_container(oo.load_config(tmp_path / name, overrides, defaults))

    return load


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(("name", "text"), [("a.yaml", YAML), ("a.JSON", JSON)], ids=["y", "j"])
def test_files_read_alike_however_they_were_saved(load, name, text, newline, encoding):
    assert load(text.replace("\n", newline).encode(encoding), name=name) == CLEAN


@pytest.mark.parametrize(
    ("text", "value"),
    [
        *[("1e-3", 0.001), ("1E5", 1e5), ("-.5e1", -5.0), ("2.", 2.0), ("-.inf", -float("inf"))],
        *[("010", 10), ("09", 9), ("1_000", 1000), ("-3", -3), ("'1'", "1"), ("1.2.3", "1.2.3")],
        *[("12:30", "12:30"), ("2024-01-02", "2024-01-02"), ("false", False), ("null", None)],
        *[("[1, 1e2]", [1, 100.0]), ("{a: 1}", {"a": 1}), ("s3://b/c=d", "s3://b/c=d")],
    ],
)
def test_a_value_means_the_same_in_a_file_and_an_override(load, text, value):
    for found in (load(f"x: {text}")["x"], load("", f"x={text}")["x"]):
        assert (found, type(found)) == (value, type(value))


def test_an_override_keeps_what_yaml_would_take_for_syntax(load):
    assert load("", "a=try #2: wide", "b=*.pt") == {"a": "try #2: wide", "b": "*.pt"}


def test_overrides_beat_the_file_which_beats_the_defaults(load):
    defaults = {"a": 1, "sgd": {"lr": 1, "momentum": 1, "decay": 1}, "sizes": [1, 2]}
    found = load("sgd: {lr: 2, momentum: 2}\nsizes: [3]", "sgd.lr=3", defaults=defaults)
    assert found == {"a": 1, "sgd": {"lr": 3, "momentum": 2, "decay": 1}, "sizes": [3]}
    assert defaults["sgd"]["lr"] == 1


def test_the_file_is_optional():
    assert oo.load_config(None, "lr=2", {"lr": 1, "epochs": 3}) == {"lr": 2, "epochs": 3}


@pytest.mark.parametrize("key", ["observers.1.seconds", "observers[1].seconds"])
def test_an_override_reaches_into_a_list(load, key):
    assert [entry.get("seconds") for entry in load(YAML, f"{key}=9")["observers"]] == [None, 9]


def test_an_override_leaves_an_alias_of_its_target_alone(load):
    found = load("a: &a {x: 1, y: 1}\nb: *a\nc: &c {<<: *a, y: 3}\nd: {<<: *c}", "a.x=2")
    assert [list(group.values()) for group in found.values()] == [[2, 1], [1, 1], [1, 3], [1, 3]]


def test_the_result_is_frozen(tmp_path):
    (tmp_path / "a.yaml").write_text(YAML, encoding="utf-8")
    config = oo.load_config(tmp_path / "a.yaml")
    with pytest.raises(ReadonlyConfigError):
        config.observers[1].seconds = 1
    with pytest.raises(AttributeError, match="lrr"):
        _ = config.lrr
    assert oo.load_config(None, ["lr=1"], defaults=config).lr == 1


def test_with_defaults_an_unknown_key_names_its_place_and_the_nearest(load):
    defaults = {"sgd": {"momentum": 0.9}, "tags": {}, "extra": None}
    with pytest.raises(ValueError, match=r"run.yaml: 'sgd.momentun' .* mean 'momentum'\?$"):
        load("sgd: {momentun: 1}", defaults=defaults)
    with pytest.raises(ValueError, match=r"override 'sdg.momentum=1': 'sdg' .* mean 'sgd'"):
        load("", "sdg.momentum=1", defaults=defaults)
    with pytest.raises(ValueError, match="sgd is a group of momentum"):
        load("sgd: 1", defaults=defaults)
    found = load("tags: {a: 1}", "extra.b=2", defaults=defaults)
    assert (found["tags"], found["extra"]) == ({"a": 1}, {"b": 2})


@pytest.mark.parametrize("text", ["lr: 0,001", "lr: '1e-3'", "size: 10 000", "shuffle: 'False'"])
def test_text_that_was_meant_as_a_number_or_a_flag_is_refused(load, text):
    defaults = {"lr": 0.1, "size": 1, "shuffle": True}
    with pytest.raises(ValueError, match="is the text"):
        load(text, defaults=defaults)
    assert load("size: auto", defaults=defaults)["size"] == "auto"


@dataclass
class Settings:
    lr: float = 0.1
    epochs: int = "???"
    sizes: list[int] = field(default_factory=list)


def test_a_dataclass_checks_types_and_required_values(load):
    found = load("lr: 1\nepochs: 2\nsizes: ['${epochs}']", defaults=Settings)
    assert (found, type(found["lr"])) == ({"lr": 1.0, "epochs": 2, "sizes": [2]}, float)
    with pytest.raises(ValueError, match=r"run.yaml: lr: .*fast"):
        load("lr: fast\nepochs: 2", defaults=Settings())
    with pytest.raises(ValueError, match="epochs needs a value"):
        load("", defaults=Settings)


def test_references_follow_the_overrides(load):
    text = """
    n: 1
    sgd: {lr: 0.1, twin: '${.lr}', up: '${..n}'}
    copy: ${sgd}
    sizes: [4, '${copy.lr}']
    folder: runs/${n}-${sizes[1]}
    """
    found = load(text, "n=2", "sgd.lr=0.5", "late=${sizes.0}")
    assert found["copy"] == {"lr": 0.5, "twin": 0.5, "up": 2}
    assert (found["folder"], found["late"]) == ("runs/2-0.5", 4)


@pytest.mark.parametrize(
    "text",
    [
        "a: ${probe:}",
        "a: ['x ${oc.env:HOME}']",
        "name: probe\na: ${${name}:}",
        "dollar: $\na: ${dollar}{probe:}",
        r"a: \\${probe:}",
    ],
)
@pytest.mark.filterwarnings("ignore:register_new_resolver")
def test_no_resolver_is_called(load, text):
    calls = []
    OmegaConf.register_new_resolver("probe", lambda: calls.append(1), replace=True)
    try:
        with pytest.raises(ValueError, match="can only name another key"):
            load(text, "other.x=1")
    finally:
        OmegaConf.clear_resolver("probe")
    assert not calls


def test_no_tag_is_built(load, tmp_path):
    with pytest.raises(ValueError, match=r"line 2: the tag .*os.mkdir is not allowed"):
        load(f"a: 1\nb: !!python/object/apply:os.mkdir ['{tmp_path}/made']")
    assert not (tmp_path / "made").exists()


def doubling(first, step):
    return "\n".join([first, *(step.format(n=n, m=n - 1) for n in range(1, 30))])


@pytest.mark.parametrize(
    ("name", "text", "problem"),
    [
        ("a.yaml", "#" * 1_000_001, "larger than 1 MB"),
        ("a.yaml", "a: " + "[" * 50 + "]" * 50, "more than 50 deep"),
        ("a.yaml", "a: " + "[" * 400_000, "more than 50 deep|nesting depth"),
        ("a.json", '{"a":' + "[" * 50 + "]" * 50 + "}", "more than 50 deep"),
        ("a.json", "[" * 400_000, "more than 50 deep"),
        ("a.yaml", f"a: &a {'[' * 30}{']' * 30}\nb: {'[' * 30}*a{']' * 30}", "more than 50 deep"),
        ("a.yaml", "a: &a [*a]", "100,000 nodes"),
        ("a.yaml", doubling("a0: &a0 [1]", "a{n}: &a{n} [*a{m}, *a{m}]"), "100,000 nodes"),
        ("a.yaml", doubling("a0: &a0 {x: 1}", "a{n}: &a{n} {{<<: [*a{m}, *a{m}]}}"), "100,000"),
        ("a.yaml", doubling("a0: x", "a{n}: ${{a{m}}}${{a{m}}}"), "100,000 nodes"),
        ("a.yaml", f"a: &a {'x' * 500_000}\nb: [{'*a,' * 100}]", "100,000 nodes"),
        ("a.yaml", f"a: {'x' * 500_000}\nb: {'${a}' * 100}", "100,000 nodes"),
        ("a.yaml", "a: ${b}\nb: ${a}", "refers to itself"),
        ("a.yaml", "a: {b: '${a}'}", "refers to itself"),
        ("a.yaml", "epochs: 1\na: ${epoch}", r"a: there is no \$\{epoch\}. Did you mean 'epochs'"),
        ("a.yaml", "a: [1]\nb: x${a}", "that is a group"),
        ("a.yaml", "a: 1\nb: 2\na: 3", "'a' is given twice"),
        ("a.json", '{"a": 1, "a": 3}', "'a' is given twice"),
        ("a.yaml", "- type: Loss", "not a list"),
        ("a.yaml", "a:\n\tb: 1", "a.yaml, line 2: .*not tabs"),
        ("a.yaml", "a:\nb: runs/${a}", "that is empty"),
        ("a.yaml", "a: 1\n---\na: 2", "single document"),
        ("a.json", '{"a": 1,\n}', "a.json: .*line"),
        ("a.yaml", "a: café".encode("cp1252"), "a.yaml: .*UTF-8"),
    ],
    ids=lambda value: repr(value[:20]),
)
def test_a_bad_file_is_refused_with_the_reason(load, name, text, problem):
    with pytest.raises(ValueError, match=problem):
        load(text, name=name)


def test_files_at_the_limits_are_read(load):
    assert load("#" * 999_995 + "\na: 1") == {"a": 1}
    deep = '{"a":' * 50 + "1" + "}" * 50
    assert load(deep) == load(deep, name="a.json") == json.loads(deep)


@pytest.mark.parametrize(
    ("override", "problem"),
    [
        ("lr", "key=value"),
        ("--lr=1", "key=value"),
        ("observers.2.type=Loss", "observers is a list of 2"),
        ("lr.x=1", "lr is 0.001"),
        ("lr=[1", "line"),
    ],
)
def test_a_bad_override_is_quoted(load, override, problem):
    with pytest.raises(ValueError, match=f"The override .*{problem}"):
        load(YAML, override)


words = st.text("abc xyz/:#é", max_size=6)
leaves = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | words
trees = st.recursive(leaves, lambda t: st.lists(t) | st.dictionaries(words, t), max_leaves=6)


@given(st.dictionaries(words, trees, max_size=3))
def test_what_the_libraries_write_is_read_back(tmp_path_factory, tree):
    folder = tmp_path_factory.getbasetemp()
    for name, text in {"tree.json": json.dumps(tree), "tree.yaml": yaml.safe_dump(tree)}.items():
        (folder / name).write_text(text)
        assert OmegaConf.to_container(oo.load_config(folder / name)) == tree


def test_without_the_extras_dicts_still_build_and_the_rest_names_its_extra():
    script = """
import sys
sys.modules.update(dict.fromkeys(["omegaconf", "yaml", "lightning", "ignite"]))
import olympus_obs as oo
obs = oo.ObserverList.from_config({"observers": [{"type": "Loss"}]})
for call in (
    lambda: oo.load_config("a.yaml"),
    lambda: oo.integrations.lightning_callback(obs),
    lambda: oo.integrations.attach_ignite(None, obs),
):
    try:
        call()
    except ImportError as error:
        print(error)
"""
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    extras = [line.split("olympus_obs[")[1].split("]")[0] for line in done.stdout.splitlines()]
    assert extras == ["config", "lightning", "ignite"]


@pytest.mark.parametrize("text", ["007", "1.10", "7", "1e5", "no", "1_000", "-0", ".inf"])
def test_an_override_of_text_stays_text(load, text):
    given = [f"name={text}", f"run.tags=[{text}]", f"list.0={text}", f"group={{id: {text}}}"]
    file = "name: a\nrun: {tags: [a, b]}\nlist: [a, 1]\ngroup: {id: a}"
    expected = {"name": text, "run": {"tags": [text]}, "list": [text, 1], "group": {"id": text}}
    assert load(file, *given) == load("", *given, defaults=yaml.safe_load(file)) == expected


@pytest.mark.parametrize(
    ("old", "text", "value"),
    [
        *[(0.1, "1", 1.0), (10, "1e3", 1000), (0, "0.5", 0.5), (True, "0", False)],
        *[(None, "007", 7), ("auto", "32", 32), ("epoch", "100", 100), ("HIGH", "5", 5)],
        *[("a.pt", "null", None), ("a.pt", "false", False), (8, "auto", "auto")],
        *[(1.0, "inf", math.inf), (1.0, "'inf'", "inf"), ("a", "inf", "inf")],
        *[("a", "[draft] run", "[draft] run"), ("a", "'None'", "None"), (Path("a"), "007", "007")],
    ],
)
def test_an_override_has_the_type_that_its_setting_calls_for(old, text, value):
    found = oo.load_config(None, [f"x={text}"], {"x": old}).x
    assert (found, type(found)) == (value, type(value))


@dataclass
class Names:
    required: str = "???"
    optional: str | None = None
    several: list[str] = field(default_factory=list)


def test_text_settings_keep_their_spelling_by_declared_type_and_in_a_file(load):
    expected = {"required": "007", "optional": "1.10", "several": ["01"]}
    assert load("", "required=007", "optional=1.10", "several=[01]", defaults=Names) == expected
    assert load("required: 007\noptional: 1.10\nseveral: [01]", defaults=Names) == expected
    defaults = {"version": "1.0", "country": "se", "precision": "bf16"}
    found = load("version: 1.10\ncountry: no\nprecision: 32", defaults=defaults)
    assert found == {"version": "1.10", "country": "no", "precision": 32}


@pytest.mark.parametrize("override", ["shuffle=flase", "lr=0,01", "sizes=64,32"])
def test_text_in_place_of_a_number_a_flag_or_a_list_has_to_be_quoted(load, override):
    file, (key, text) = "shuffle: true\nlr: 0.1\nsizes: [1]", override.split("=")
    with pytest.raises(ValueError, match=f"{key} is .*quote"):
        load(file, override)
    assert load(file, f"{key}='{text}'")[key] == text


def test_a_files_text_for_a_flag_is_refused(load):
    with pytest.raises(ValueError, match="shuffle is the text 'flase'"):
        load("shuffle: flase", defaults={"shuffle": True})


@pytest.mark.parametrize(
    ("file", "overrides", "message"),
    [
        ("sizes: [1]", ["sizes=64"], "in place of a list"),
        ("clip: null", ["clip=None"], "None is written null"),
        ("clip: None", [], "line 1.*None is written null"),
    ],
)
def test_pythons_spelling_of_a_list_or_of_nothing_warns(load, file, overrides, message):
    with pytest.warns(oo.ObserverWarning, match=message):
        load(file, *overrides)


def test_a_key_in_an_error_is_no_command_to_the_terminal(load):
    with pytest.raises(ValueError, match=r"\\x1b\[2J needs a value"):
        load('"\\e[2J": ???')


@pytest.mark.parametrize("blank", ["\xa0", "\u202f", "\u3000", "\u200b"])
@pytest.mark.parametrize(
    "second", ["__lr: 1", "  _lr: 1", "  lr:_1", "  -_a", "  -_a: 1", "b:_1", "_# c", "_"]
)
def test_a_false_space_is_named_with_its_line(load, second, blank):
    with pytest.raises(ValueError, match=rf"line [23]: .*U\+{ord(blank):04X}"):
        load(f"sgd:\n{second.replace('_', blank)}\nlast: 1\n")


def test_false_spaces_are_kept_where_they_are_text(load):
    text = "a: 10\xa0km # \xa0c\nb: '\xa0x'\nc: |\n  \xa0x:\xa0y\n"
    assert load(text) == {"a": "10\xa0km", "b": "\xa0x", "c": "\xa0x:\xa0y\n"}


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ("0.1\xa0", "no-break space"),
        ("{lr\xa0: 1}", "no-break space"),
        ("\u201cadam\u201d", "straight quotes"),
        ("1e\u20133", "not a minus"),
        (r'"C:\new\train"', "backslash"),
    ],
)
def test_a_value_that_is_not_what_it_looks_like_warns(load, value, cause):
    with pytest.warns(oo.ObserverWarning, match=f"line 2: .*{cause}"):
        load(f"a: 1\nb: {value}\n")


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.yaml", "```yaml\na: 1\n```", "Markdown"),
        ("a.yaml", r'a: "C:\data"', "backslash"),
        ("a.yaml", "a: 1\nb:2\nc: 3", "space after the colon"),
        ("a.yaml", "a = 1\nb = 2", "key: value"),
        ("a.yaml", "a: 1\nb\uff1a 2\nc: 3", "fullwidth colon"),
        ("a.yaml", "a: *.pt", "quote text"),
        ("a.yaml", "a: 1\n<<<<<<< HEAD\nb: 2", "merge conflict"),
        ("a.json", '{\n\xa0"a": 1}', "no-break space"),
        ("a.json", "{\u201ca\u201d: 1}", "straight quotes"),
        ("a.json", '{"a": 1,\n}', "no comma"),
        ("a.json", '// note\n{"a": 1}', "no comments"),
        ("a.json", '{"a": True}', "unlike Python"),
        ("a.json", "", "is empty"),
    ],
)
def test_a_syntax_error_comes_with_its_likely_cause(load, name, text, cause):
    with pytest.raises(ValueError, match=f"Likely cause: .*{cause}"), warnings.catch_warnings():
        warnings.simplefilter("ignore", oo.ObserverWarning)
        load(text, name=name)


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        *[(({"lr": 1},), "path"), ((None, {"lr": 1}), "overrides"), ((None, [1]), "overrides")],
        ((None, [], "base.yaml"), "defaults"),
    ],
)
def test_an_argument_of_the_wrong_type_is_named(arguments, name):
    with pytest.raises(TypeError, match=f"load_config: {name} is"):
        oo.load_config(*arguments)
