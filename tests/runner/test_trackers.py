"""Numbers that a script gives to the real trackers, offline."""

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from olympus_obs.runner.trackers import _log
from tests.runner.records import MODEL, info_of, logged
from tests.support import python


@pytest.mark.parametrize("module", ["torch.utils.tensorboard", "tensorboardX"])
def test_a_summary_writer(run, module):
    run(
        f"{MODEL}from {module} import SummaryWriter\n"
        "with SummaryWriter('board') as writer:\n"
        "    fit(model, epochs=1)\n"
        "    writer.add_scalar('Loss/val', torch.tensor(0.25), 7)\n"
        "    writer.add_scalar(tag='acc', scalar_value=0.123)\n"
        "    writer.add_scalars('F1', {'a': 1, 'b': 2})\n"
        "print('acc: 0.1')"
    )
    found = [logged(f"script_{name}") for name in ("loss_val", "acc", "f1_b")]
    assert found == [[(13, 0.25)], [(13, 0.123)], [(13, 2)]]
    assert info_of()["script_lines"]["script_loss_val"] == "Loss/val"
    (event,) = EventAccumulator("board").Reload().Scalars("Loss/val")
    assert (event.step, event.value) == (7, 0.25)


def test_wandb_and_mlflow(tmp_path):
    (tmp_path / "train.py").write_text(
        "import os\n"
        "os.environ['MLFLOW_ALLOW_FILE_STORE'] = 'true'\n"
        "import mlflow, wandb\n"
        "from mlflow import log_metric\n"
        "with wandb.init(mode='offline') as run:\n"
        "    wandb.log({'val': {'acc': 0.5}, 'note': 'text', 'done': True})\n"
        "    run.log(data={'reward': 3})\n"
        "    assert run.summary['reward'] == 3\n"
        "mlflow.set_tracking_uri('file:mlruns')\n"
        "with mlflow.start_run() as run:\n"
        "    log_metric('rmse', 0.25, step=1)\n"
        "    mlflow.log_metrics({'mae': 0.125})\n"
        "assert mlflow.get_run(run.info.run_id).data.metrics == {'rmse': 0.25, 'mae': 0.125}\n"
    )
    python("-m", "olympus_obs", "run", "--dir", "run", "train.py", cwd=tmp_path)
    folder = tmp_path / "run"
    found = {name: logged(name, folder) for name in info_of(folder)["script_lines"]}
    given = {"val_acc": 0.5, "reward": 3, "rmse": 0.25, "mae": 0.125}
    assert found == {f"script_{name}": [(0, value)] for name, value in given.items()}


def test_a_value_on_a_device_is_fetched_once_for_the_tracker_and_for_us():
    fetches, taken = [], []

    class Elsewhere(torch.Tensor):
        is_cpu = False

        def cpu(self):
            fetches.append(self)
            return self.as_subclass(torch.Tensor)

    data = {"loss": torch.tensor(0.5).as_subclass(Elsewhere)}
    got = _log(lambda numbers, _: taken.append(numbers), ("data",), lambda data: data["loss"], data)
    assert (type(got), len(fetches), taken) == (torch.Tensor, 1, [{"loss": 0.5}])


@pytest.mark.parametrize("module", ["torch.utils.tensorboard", "tensorboardX"])
def test_writers_in_the_folders_of_two_splits_give_two_values(run, module):
    run(
        f"from {module} import SummaryWriter\n"
        "with SummaryWriter('board/train') as a, SummaryWriter('board/val') as b:\n"
        "    for n in (1, 2):\n"
        "        a.add_scalar('loss', n), b.add_scalar('loss', 10 * n), b.add_scalar('f1', n)\n"
    )
    found = {name: [value for _, value in logged(name)] for name in info_of()["script_lines"]}
    assert found == {"script_loss": [1, 2], "script_val_loss": [10, 20], "script_f1": [1, 2]}
