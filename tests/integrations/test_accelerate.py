import pytest
import torch
import torch.nn.functional as F
from accelerate import Accelerator
from accelerate.utils import DataLoaderConfiguration

import olympus_obs as oo
from tests.integrations.problem import assert_like_plain, observers, setup


def prepared(accumulate=1, shuffle=False, **loading):
    accelerator = Accelerator(
        cpu=True,
        gradient_accumulation_steps=accumulate,
        dataloader_config=DataLoaderConfiguration(**loading),
    )
    return accelerator, *accelerator.prepare(*setup(shuffle=shuffle))


def train(obs, epochs, accelerator, model, optimizer, loader):
    for _ in obs.epochs(epochs):
        for x, y in obs.batches(loader):
            with accelerator.accumulate(model):
                logits = model(x)
                accelerator.backward(loss := F.cross_entropy(logits, y))
                optimizer.step()
                optimizer.zero_grad()
            obs.record(loss=loss, predictions=logits, update=accelerator.sync_gradients)
    return obs


@pytest.mark.parametrize("accumulate", [1, 3])
def test_same_numbers_as_a_plain_loop(accumulate):
    _, model, optimizer, _ = parts = prepared(accumulate)
    validation = oo.Validation(parts[0].prepare(setup()[2]), loss_fn=F.cross_entropy)
    obs = train(observers(validation, oo.LearningRate(optimizer), task=model), 2, *parts)
    assert_like_plain(obs, 2, accumulate)
    x, y = setup()[2].dataset.tensors
    assert obs.value()["validation_loss"] == pytest.approx(F.cross_entropy(model(x), y).item())
    assert obs.value()["lr"] == 0.1


def test_a_resume_from_accelerates_checkpoint(tmp_path):
    for epochs in (1, 3):
        parts, obs = prepared(), observers()
        parts[0].register_for_checkpointing(obs)
        if epochs > 1:
            parts[0].load_state(tmp_path)
        train(obs, epochs, *parts)
        parts[0].save_state(tmp_path)
    assert_like_plain(obs, 3)


@pytest.mark.parametrize("accumulate", [1, 3])
@pytest.mark.parametrize(
    "loading",
    [
        {},
        {"use_seedable_sampler": True},
        {"use_stateful_dataloader": True},
    ],
    ids=str,
)
def test_a_stop_in_mid_epoch_resumes_exactly(tmp_path, loading, accumulate):
    def run(folder, stop_at=None):
        _, model, optimizer, _ = parts = prepared(accumulate, shuffle=True, **loading)
        saver = oo.Checkpointer(tmp_path / folder, {"model": model, "optimizer": optimizer})
        return train(observers(saver, stop_at=stop_at), 3, *parts), model.weight

    whole, weight = run("whole")
    stopped, _ = run("broken", stop_at=f"batch 3 step {8 if accumulate == 1 else 3}")
    assert (stopped.clock.epoch, stopped.clock.batch) == (1, 3)
    resumed, resumed_weight = run("broken")
    assert resumed.value() == whole.value()
    assert torch.equal(resumed_weight, weight)


@pytest.mark.parametrize("stop_at", [1, 2, 5, 6, 10])
def test_a_stateful_loader_goes_on_in_its_order_from_any_batch(tmp_path, stop_at):
    def run(folder, stop_at=None):
        accelerator = prepared(use_stateful_dataloader=True)[0]
        torch.manual_seed(0)
        loader = accelerator.prepare(torch.utils.data.DataLoader(range(5), shuffle=True))
        obs = oo.ObserverList(oo.Checkpointer(tmp_path / folder, {}))
        for _ in obs.epochs(3):
            for batch in obs.batches(loader):
                yield batch.item()
                if obs.clock.global_step + 1 == stop_at:
                    obs.request_stop("")

    assert [*run("broken", stop_at), *run("broken")] == [*run("whole")]
