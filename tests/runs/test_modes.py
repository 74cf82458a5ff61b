import pytest

from olympus_obs.runs.modes import mode_by_name

NAMES = {
    "min": "loss val_loss loss_d errg trainloss top1_error reward_loss test_ppl rmse loss1",
    "max": "acc acc1 test_accuracy val_f1 roc_auc mean_reward miou top5 map50 r2",
    None: "lr d_x entropy loss_scale reward_std grad_acc_steps terrain accel f2 glossary",
}


@pytest.mark.parametrize("mode", NAMES)
def test_the_words_of_a_name_say_what_is_best(mode):
    found = {name: mode_by_name(f"script_{name}") for name in NAMES[mode].split()}
    assert found == dict.fromkeys(found, mode)
