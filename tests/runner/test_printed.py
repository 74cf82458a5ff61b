"""Lines of the kinds that training scripts print, with model-labelled values."""
# ruff: noqa: E501

import math

import pytest

from olympus_obs.runner.printed import MAX_LINE, snake_case, values_in

# Each line is followed by "=>" and its values.
LINES = """
Step 1,200 | loss 1,234.56 => loss=1234.56
Loss: train 0.31, val 0.52 => train_loss=0.31 val_loss=0.52
Accuracy: 0.91 on train, 0.85 on test => train_accuracy=0.91 test_accuracy=0.85
Epoch: 3, Loss: .4312 => loss=0.4312
Epoch 3 - loss - 0.41 => loss=0.41
Epoch 3: loss -> 0.41 => loss=0.41
('Epoch', 3, 'loss', 0.41) => loss=0.41
2025-02-11 14:02:33.120 | INFO     | __main__:train:88 - loss: 0.51 => loss=0.51
[2024-01-02 10:11:12 train.py:88] loss: 0.41 => loss=0.41
New best accuracy 0.912 (previous 0.901) => new_best_accuracy=0.912
Epoch [1/5], Step [100/600], Loss: 0.25 => loss=0.25
[3,   200] loss: 1.5 => loss=1.5
loss: 2.25  [   64/60000] => loss=2.25
 Accuracy: 45.5%, Avg loss: 2.1 => accuracy=45.5 avg_loss=2.1
Train Epoch: 1 [0/600 (0%)]\tLoss: 2.3 => train_loss=2.3
Test set: Average loss: 0.05, Accuracy: 98/100 (98%) => test_average_loss=0.05 test_accuracy=0.98
Test set: Average loss: 0.07, Accuracy: 91.0/100 (91%) => test_average_loss=0.07 test_accuracy=0.91
Test set results: loss= 0.7 accuracy= 0.8 => test_loss=0.7 test_accuracy=0.8
====> Epoch: 1 Average loss: 164.1 => average_loss=164.1
====> Test set loss: 121.5 => test_set_loss=121.5
Loss = 1.45 | Batch = 781 | Accuracy = 45.2: 100% 782/782 [00:49<00:00, 15.66it/s] => loss=1.45 accuracy=45.2
Loss=2.4 Batch_id=97 Accuracy=9.9: 100%|████| 98/98 [00:08<00:00, 11.62it/s] => loss=2.4 accuracy=9.9
Epoch 1/9: 100%|██▎ | 31/31 [10:23<00:00, 5.01it/s, loss=0.12, dm_loss=0.1] => loss=0.12 dm_loss=0.1
Training:   0%|   | 0/391 [01:09<?, ?it/s, loss=0.04] => training_loss=0.04
Epoch 0: 50%|5| 5/10 [00:01<00:01, 3.1it/s, v_num=2, train_loss_step=0.3] => train_loss_step=0.3
Epoch 2/10 - Average Loss: 0.04 => average_loss=0.04
[Epoch 1/100] Avg Loss: 0.12, Avg DM Loss: 0.1 => avg_loss=0.12 avg_dm_loss=0.1
loss = 0.016, step = 400 => loss=0.016
Epoch: [0][ 1/505]\tTime  4.3 ( 4.3)\tData  1.9 ( 1.9)\tLoss 7.0e+00 (7.1e+00)\tAcc@1   0.00 (  0.04) => loss=7 acc_1=0
Test: [10/79]\tTime 0.1 (0.2)\tLoss 0.5 (0.6)\tPrec@1 81.2 (80.1) => test_loss=0.5 test_prec_1=81.2
Accuracy of the network on the 10000 test images: 54 % => test_accuracy=54
Test Accuracy of the model on the 10000 test images: 98.9 % => test_accuracy=98.9
Accuracy of   car : 65 % => accuracy_of_car=65
Accuracy for class: plane is 61.5 % => accuracy_for_plane=61.5
Accuracy on test set: 0.91 => accuracy_on_test_set=0.91
step 500: train loss 1.99, val loss 2.08 => train_loss=1.99 val_loss=2.08
iter 10: loss 3.14, time 220.50ms, mfu 1.69% => loss=3.14 mfu=1.69
Epoch: 1 \tTraining Loss: 0.10 \tValidation Loss: 0.49\tElapsed: 0:02:04.72 => training_loss=0.1 validation_loss=0.49
Epoch: 2, Steps: 67 | Train Loss: 0.42 Vali Loss: 0.28 => train_loss=0.42 vali_loss=0.28
\titers: 100, epoch: 2 | loss: 0.37 => loss=0.37
  Val Loss  : 0.3 | Val Acc  : 0.9 | Val F1: 0.8 => val_loss=0.3 val_acc=0.9 val_f1=0.8
Epoch [01/20] (lr: 0.001) Train Loss: 0.4 | Train Acc: 81.5% => lr=0.001 train_loss=0.4 train_acc=81.5
Epoch 3 | Train Loss: 0.3, Acc: 0.9 | Val Loss: 0.4, Acc: 0.8 => train_loss=0.3 train_acc=0.9 val_loss=0.4 val_acc=0.8
Epoch 3 | Val | loss 0.4 | acc 0.8 => val_loss=0.4 val_acc=0.8
Epoch 3, train loss 0.3, lr 1e-3 => train_loss=0.3 lr=0.001
| epoch   1 |   200/ 2983 batches | lr 20.00 | ms/batch 31.2 | loss  7.6 | ppl  2060.5 => lr=20 loss=7.6 ppl=2060.5
| End of training | test loss  4.7 | test ppl   110.4 => test_loss=4.7 test_ppl=110.4
[1/25][50/782] Loss_D: 0.5 Loss_G: 4.1 D(x): 0.8 D(G(z)): 0.2 / 0.1 => loss_d=0.5 loss_g=4.1 d_x=0.8
469/469 [=====] - 2s 3ms/step - loss: 0.3 - val_accuracy: 0.9 => loss=0.3 val_accuracy=0.9
INFO:root:Epoch 3 loss=0.5 => loss=0.5
INFO:__main__:Test: loss=0.5 => test_loss=0.5
03/18/2024 09:41:07 - INFO - __main__ -   eval_loss = 0.33 => eval_loss=0.33
[2024-03-18 09:41:07,552][__main__][INFO] - val loss 0.2 acc 0.7 => val_loss=0.2 val_acc=0.7
2021-06-21 11:53:26,462 Test loss: 0.2, acc: 0.7 => test_loss=0.2 test_acc=0.7
{'eval_loss': 0.4, 'eval_runtime': 1.2, 'eval_samples_per_second': 81.5, 'epoch': 1.0} => eval_loss=0.4
{"train/loss": 0.5, "val/acc": 0.25, "step": 10} => train_loss=0.5 val_acc=0.25
epoch 0: {'accuracy': 0.84, 'f1': np.float64(0.89)} => accuracy=0.84 f1=0.89
Average loss at step 200: 5.5 => average_loss=5.5
Cost after iteration 100: 0.58 => cost=0.58
Loss after 500 iterations: 0.3 => loss=0.3
The final accuracy is 0.93. => final_accuracy=0.93
Episode 10, reward -200, epsilon 0.9 => reward=-200
global_step=400, episodic_return=[21.] => episodic_return=21
global_step=400, episodic_return=21.0 => episodic_return=21
Epoch: 0001 cost = 0.53 => cost=0.53
Epoch: 010, Loss: 0.9, Train: 0.8, Val: 0.7, Test: 0.6 => loss=0.9 train=0.8 val=0.7 test=0.6
Top-1 error: 23.5 Top 5 error: 6.9 => top_1_error=23.5 top_5_error=6.9
mAP@0.5: 0.61, mIoU: 0.4 => map_0_5=0.61 miou=0.4
===> Avg. PSNR: 24.5 dB => avg_psnr=24.5
Best val Acc: 0.93 => best_val_acc=0.93
Training complete. Best accuracy: 0.93 => best_accuracy=0.93
Style Loss : 4.1 Content Loss: 3.9 => style_loss=4.1 content_loss=3.9
loss: tensor(0.5, device='cuda:0', grad_fn=<NllLossBackward0>) => loss=0.5
loss:0.5,acc:0.25 => loss=0.5 acc=0.25
Got 950 / 1000 correct (95.00) => correct=0.95
Reached 97.5% accuracy => accuracy=97.5
Precision: 0.8, Recall: 0.7, F1-score: 0.75, AUC: 1 => precision=0.8 recall=0.7 f1_score=0.75 auc=1
|    ep_rew_mean     | 22.5     | => ep_rew_mean=22.5
Training loss (for one batch) at step 200: 0.7 => training_loss=0.7
step 7 | tok/sec: 1520.5 | loss 3.5 | grad norm 1.5 | mem 3.2GB => loss=3.5 grad_norm=1.5
train/val loss: 0.3/0.4 => train_loss=0.3 val_loss=0.4
loss/acc: 0.5/0.9 => loss=0.5 acc=0.9
Round 4 | Loss G/D 1.5/0.2 => loss_g=1.5 loss_d=0.2
Epoch 4 | Critic Loss >> 0.6 => critic_loss=0.6
Epoch 4 - 0.51 loss, 0.91 acc => loss=0.51 acc=0.91
Step 9; Percent complete: 0.5%; Mean loss: 8.5 => mean_loss=8.5
Episode 9 - Mean Reward 6.5 - Mean Q Value 0.5 - Epsilon 0.9 => mean_reward=6.5 mean_q_value=0.5
Ep: 9 | ep_r: 1.5 => ep_r=1.5
Epoch(val) [4] acc: 0.5 => val_acc=0.5
  val_top_k_acc : 0.9 => val_top_k_acc=0.9
[Epoch 4] [source_acc: 80%, target_acc: 60%] => source_acc=80 target_acc=60
│  test_acc  │  0.97  │ => test_acc=0.97
Epoch 4: 'val_loss' reached 0.41 (best 0.40), saving model to 'a.ckpt' as top 1 => val_loss=0.41
Accuracy: 90 out of 100 => accuracy=0.9
PSNR: 31.2dB SSIM: 0.91 => psnr=31.2 ssim=0.91
Test ROCAUC: 0.75 => test_rocauc=0.75
Step 3 BT 0.2 [info loss: 0.5] => info_loss=0.5
The mean reward is now 9.5! => mean_reward=9.5
R^2: 0.75 => r2=0.75
Highest Valid: 71.5 ± 0.3 => highest_valid=71.5
Losses: [D: 0.8] [G: 0.9] => d=0.8 g=0.9
Epoch 8 | Val P@5 0.25, R@5 0.5 => val_p_5=0.25 val_r_5=0.5
mAP: 0.6, Rank-5: 0.9 => map=0.6 rank_5=0.9
best_epoch = 7.0, loss = 0.5 => loss=0.5
Step 3 - loss: 0.5/ 0.6(avg) => loss=0.5
round 2 macroF1 0.7 => macro_f1=0.7
Valid: 0.7312, Test: 0.7105 => valid=0.7312 test=0.7105
Finished | Best Dev 0.6415 => best_dev=0.6415
Kept the third one with 0.75 accuracy. => accuracy=0.75
验证损失\uff1a0.35, 准确率: 91.5% => 验证损失=0.35 准确率=91.5
"""
NO_VALUES = """
Target accuracy: 0.95
train: 0.8, val: 0.1, test: 0.1
Final test: 1000
Acc: 98.00/100.00
Dataset with 10 loss terms
Process rank-0: 4
user@10: 3
Recall (AR) @[ IoU=0.50 | area= all ] = 0.8
loss: 0,4312
Error code 1.5
grad_acc: 4
Epoch 2: val_loss improved from 0.58 to 0.56, saving model to best.pth
Validation loss decreased (0.49 --> 0.48).  Saving model ...
val_loss improved from 0.5 to 0.4, saving model to m_epoch-1_val_acc-10.0.h5
val_loss did not improve from 0.3
Saved lightning_logs/epoch=3-val_loss=0.32.ckpt
Adjusting learning rate of group 0 to 1.0000e-02.
EarlyStopping counter: 1 out of 3
Epoch: 2 cost time: 34.14
\tspeed: 0.1743s/iter; left time: 373.9667s
Total params: 25,978
Params size (MB): 0.10
number of parameters: 10.65M
    lr: 0.001
Learning rate: 0.001
{'lr': 0.001, 'batch_size': 32, 'epochs': 3, 'loss': 'mse', 'dropout': 0.1}
lr: 0.01, epoch: 10, momentum: 0.9
loss_weight: 0.5
kl_coef = 0.1
max_grad_norm: 1.0
precision: 16
top_k=5 top_p=0.9
Epochs: 10, Batch: 32, LR: 0.001
Loss weights from content:  tensor([  0.0000,  22.9317])
losses: [0.5, 0.4, 0.3]
Dropout(p=0.5, inplace=False)
Config(loss=2, lr=0.1)
python train.py --loss 2 --lr 0.1
Map: 100%|██████| 3668/3668 [00:00<00:00, 9000.5 examples/s]
  0%|          | 0/782 [00:00<?, ?it/s]
HTTP Error 404: Not Found
RuntimeError: CUDA error: 59
train.py:110: UserWarning: loss 0.5 is odd
    loss = 0.5 * (a + b)
Train split: 1,003,854 characters
Train: 45000, Val: 5000
Training complete in 1m 24s
Best epoch: 3
Computing loss 20/100
Epoch 3/10
Epoch 3 took 12.5 seconds
Class 3 accuracy: 0.9
the loss of 3 ships
mean: 0.1307, std: 0.3081
Random Seed:  999
Python 3.11.7
99 1523.25
"""


@pytest.mark.parametrize("case", LINES.strip("\n").split("\n"))
def test_a_line_of_progress_gives_its_values(case):
    line, _, values = case.rpartition(" => ")
    pairs = (pair.split("=") for pair in values.split())
    assert values_in(line) == pytest.approx({name: float(value) for name, value in pairs})


@pytest.mark.parametrize("line", NO_VALUES.strip("\n").split("\n"))
def test_other_lines_give_none(line):
    assert values_in(line) == {}


def test_lines_of_one_shape_give_their_own_numbers():
    found = [values_in(f"step {step} loss {loss}") for step, loss in enumerate((2, -1.5, "nan"))]
    assert found[:2] == [{"loss": 2}, {"loss": -1.5}] and math.isnan(found[2]["loss"])


def test_a_very_long_line_is_not_read():
    assert values_in("loss: 0.5 " + "x" * MAX_LINE) == {}


def test_a_trackers_tag_becomes_a_name():
    assert list(map(snake_case, ["Loss/val", "valAcc", "top-1 (%)"])) == [
        "loss_val",
        "val_acc",
        "top_1",
    ]
