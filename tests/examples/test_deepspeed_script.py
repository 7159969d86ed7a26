import os
import runpy
import sys
from pathlib import Path

import torch

from tests.support.ranks import run_ranks

EXAMPLE = Path(__file__).parents[2] / "examples" / "deepspeed_script"


def run(size, output, epochs):
    def job(_rank):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        sys.argv[1:] = ["--deepspeed_config", str(EXAMPLE / "ds_config.json")]
        sys.argv += ["--output", str(output), "--epochs", str(epochs)]
        return runpy.run_path(str(EXAMPLE / "train.py"), run_name="__main__")["loss"].item()

    return max(run_ranks(size, job, transport=None)), torch.load(output / "pytorch_model.bin")


def test_two_ranks_that_are_interrupted_learn_what_one_does(tmp_path):
    early, _ = run(2, tmp_path / "two", epochs=1)
    late, weights = run(2, tmp_path / "two", epochs=3)
    assert late < 0.6 * early
    torch.testing.assert_close(weights, run(1, tmp_path / "one", epochs=3)[1])
