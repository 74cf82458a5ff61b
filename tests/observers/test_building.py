import copy
import json
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from omegaconf import OmegaConf
from torch import nn
from torchmetrics import MeanSquaredError

import olympus_obs as oo
from olympus_obs.registry import TYPES

LOADER = [(torch.eye(3), torch.tensor([0, 1, 1]))]


@pytest.fixture(autouse=True)
def registry_as_it_was():
    before = dict(TYPES)
    yield
    TYPES.clear()
    TYPES.update(before)


def build(*entries, **objects):
    return oo.ObserverList.from_config({"observers": list(entries)}, **objects)


def test_a_file_trains_and_is_saved_with_the_run(tmp_path):
    (tmp_path / "run.yaml").write_text("""
    lr: 1e-3
    folder: ???
    observers:
      - {type: Loss, key: main, priority: HIGH}
      - type: Validation
        metrics: [{type: Accuracy, top_k: 2}, {type: Accuracy}]
        every: {epoch: 2}
      - {type: Logger, directory: '${folder}', writers: [{type: CSVWriter}]}
      - {type: Checkpointer, directory: '${folder}', objects: {model: {object: task}}}
    """)
    run = tmp_path / "run"
    config = oo.load_config(tmp_path / "run.yaml", [f"folder={run}"])
    obs = oo.ObserverList.from_config(
        config, task=nn.Identity(), loader=LOADER, loss_fn=F.cross_entropy, parameters={"seed": 1}
    )
    for _ in obs.epochs(4):
        obs.record(loss=1.0)
    results = [row for row in oo.read_log(run) if row["kind"] == "result"]
    assert [row["epoch"] for row in results] == [2, 4]
    assert results[0]["validation_accuracy"] == pytest.approx(2 / 3)
    assert {"validation_loss", "validation_top2_accuracy"} < results[0].keys()
    assert obs["main"].priority == 50
    assert (run / "metrics.csv").exists() and obs["Checkpointer"].latest_path
    saved = json.loads((run / "run.json").read_text())["parameters"]
    assert saved == OmegaConf.to_container(config) | {"seed": 1}


@pytest.mark.parametrize("name", sorted(TYPES))
def test_every_built_in_can_be_named(name, tmp_path):
    needs = {"Scalar": {"key": "x"}, "Wrap": {"name": "x"}, "TimeLimit": {"seconds": 1}}
    needs |= {"Average": {"name": "x", "fn": abs}, "Evaluate": {"fn": dict}}
    entry = {"type": name, **needs.get(name, {})}
    objects = {"directory": tmp_path, "objects": {}, "loader": LOADER, "monitor": "loss"}
    objects |= {"optimizer": torch.optim.SGD(nn.Linear(1, 1).parameters()), "report": print}
    objects |= {"metric": MeanSquaredError(), "num_classes": 3}
    if name == "OptunaPruning":
        objects["trial"] = pytest.importorskip("optuna").trial.FixedTrial({})
    if name.endswith("Writer"):
        built = build({"type": "Logger", "writers": [entry]}, **objects)[0].writers[0]
    else:
        built = build(entry, **objects)[0]
    assert type(built) is getattr(oo, name)


def test_the_configuration_is_left_as_it_was():
    config = {"observers": [{"type": "Validation", "metrics": [{"type": "MAE"}], "key": "v"}]}
    before = copy.deepcopy(config)
    oo.ObserverList.from_config(config, loader=LOADER)
    assert config == before


def test_scalar_keeps_its_own_key():
    obs = build({"type": "Scalar", "key": "a"}, {"type": "Scalar", "key": "b"})
    obs.end_batch(1, None, {"a": 1, "b": 2})
    assert obs.value() == {"a": 1, "b": 2}


def test_the_lists_name_does_not_rename_its_metrics():
    obs = build({"type": "Loss"}, name="train")
    obs.end_batch(1, None, {"loss": 2.0})
    assert obs.value() == {"train_loss": 2.0}


def test_an_entry_beats_an_object_of_the_same_name():
    held_out, seen = list(LOADER), []
    obs = build(
        {"type": "Validation"},
        {"type": "Validation", "name": "test", "loader": {"object": "held_out"}},
        {"type": "Callback", "on_end_epoch": {"object": "note"}},
        task=nn.Identity(),
        loader=LOADER,
        held_out=held_out,
        note=lambda task, epoch, context: seen.append(epoch),
    )
    obs.end_epoch(1)
    assert obs[0].loader is LOADER and obs[1].loader is held_out
    assert seen == [1]


def test_registered_classes_are_built():
    @oo.register
    @dataclass
    class Clip(oo.Observer):
        optimizer: object
        tags: dict
        limit: float = 1.0

    @oo.register
    class Rows:
        def write(self, row):
            pass

    clip, logger = build(
        {"type": "Clip", "limit": 2, "tags": {"type": "baseline"}},
        {"type": "Logger", "directory": "unused", "writers": {"type": "Rows"}},
        optimizer="sgd",
    )
    assert (clip.optimizer, clip.limit, clip.tags) == ("sgd", 2, {"type": "baseline"})
    assert type(logger.writers[0]) is Rows


def test_a_classs_own_from_config_is_honoured():
    @oo.register
    class Own(oo.Observer):
        def __init__(self, config, optimizer):
            self.config = config

        @classmethod
        def from_config(cls, config):
            return cls(config, config["optimizer"])

    entry = {"type": "Own", "stages": [{"type": "warm"}], "every": {"batch": 3}, "key": "k"}
    own = build(entry, optimizer="sgd")["k"]
    assert own.config == {"stages": [{"type": "warm"}], "optimizer": "sgd"}
    assert own.frequency_batch == 3


def test_register_refuses_a_taken_name_and_a_function():
    with pytest.raises(ValueError, match="'Loss' is registered already"):
        oo.register(type("Loss", (oo.Observer,), {}))
    with pytest.raises(TypeError, match="goes on a class"):
        oo.register(print)


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"type": "EarlyStoping"}, r"\[1\]: there is no type 'EarlyStoping'.*'EarlyStopping'"),
        ({"type": "auroc"}, "Did you mean 'AUROC'"),
        ({"type": "os.system"}, "no type 'os.system'"),
        ("Speed", r"\[1\] needs a type, as in \{type: Speed\}"),
        ({"tpye": "Speed"}, "needs a type"),
        ({"type": "Accuracy", "topk": 1}, r"\[1\]: Accuracy has no option 'topk'.*'top_k'"),
        ({"type": "Speed", "evry": {}}, "Did you mean 'every'"),
        ({"type": "Speed", "every": {"epochs": 2}}, r"\[1\]: every has no unit.*'epoch'"),
        ({"type": "Speed", "every": 2}, r"every: \{epoch: 2\}"),
        ({"type": "Speed", "priority": "HI"}, r"\[1\]: Speed: priority"),
        ({"type": "Speed", "key": "Loss"}, r"\[1\]: The key 'Loss' is taken"),
        ({"type": "Validation", "metrics": [{"type": "F2"}]}, r"\[1\].metrics\[0\]: .*no type"),
        ({"type": "Validation"}, r"Validation needs 'loader'.*You passed loder="),
        ({"type": "Validation", "loader": {"object": "x"}}, r"\[1\].loader: .*no object 'x'"),
        ({"type": "EarlyStopping", "monitor": "loss", "patience": 0}, r"\[1\]: .*patience must"),
        ({"type": "EarlyStopping", "monitor": "loss", "strict": "false"}, "true or false"),
        ({"type": "CSVWriter"}, r"\[1\]: .*is not an Observer"),
    ],
)
def test_a_mistake_names_its_place(entry, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build({"type": "Loss"}, entry, loder=LOADER)


@pytest.mark.parametrize(
    ("config", "message"),
    [("a.yaml", "load_config"), ({"observer": []}, "has observer"), ({"observers": {}}, "a list")],
)
def test_a_configuration_of_the_wrong_shape(config, message):
    with pytest.raises((ValueError, TypeError), match=message):
        oo.ObserverList.from_config(config)


def test_a_misspelt_object_warns_and_a_spare_one_does_not():
    with pytest.warns(oo.ObserverWarning, match="lossfn=. Did you mean loss_fn="):
        build({"type": "Validation"}, loader=LOADER, lossfn=F.cross_entropy)
    assert len(build({"type": "EarlyStopping", "monitor": "loss"}, model=nn.Identity())) == 1
