"""Ranks that a script starts with `torch.multiprocessing`."""

import pytest

from tests.runner.records import info_of, logged, output_of
from tests.support import python

RANKS = """
import sys, torch, torch.distributed as dist, torch.multiprocessing as mp
TARGET = 1.0

def work(rank, steps):
    dist.init_process_group("gloo", "file://" + __file__ + ".store", rank=rank, world_size=2)
    weight = torch.zeros(1, requires_grad=True)
    for _ in range(steps):
        torch.nn.functional.mse_loss(weight, torch.tensor([TARGET * rank])).backward()
        with torch.no_grad():
            weight -= 0 * weight.grad
        weight.grad = None
    print("val loss", 0.5 + rank)
    dist.destroy_process_group()
    print("test loss", 0.25 + rank)

if __name__ == "__main__":
    STEPS = 3
    print("before\\nacc 0.5\\nacc 0.75")
    mp.start_processes(work, (STEPS,), 2, start_method=sys.argv[1])
    print("final score: 7")
"""


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_ranks_are_observed_together_and_get_the_changes(tmp_path, method):
    (tmp_path / "train.py").write_text(RANKS)
    ours = ("-m", "olympus_obs", "run", "--dir", "run", "--set", "TARGET=4", "--set", "STEPS=10")
    done = python(*ours, "train.py", method, cwd=tmp_path)
    folder = tmp_path / "run"
    assert logged("loss", folder) == [(10, 8)], done.stderr
    found = [logged(f"script_{name}", folder) for name in ("val_loss", "test_loss", "final_score")]
    assert found == [[(10, 0.5)], [(10, 0.25)], [(10, 7)]]
    assert output_of(folder) == (
        "before\nacc 0.5\nacc 0.75\nval loss 0.5\ntest loss 0.25\nfinal score: 7\n"
    )
    assert logged("script_acc", folder) == [(0, 0.5), (0, 0.75)]
    info = info_of(folder)
    assert (info["status"], info["parameters"]) == ("complete", {"TARGET": 4, "STEPS": 10})
    assert done.stderr.count("complete") == 1
