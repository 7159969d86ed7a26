"""`shardwise plan`."""

import argparse
import json
import os

from shardwise._tools.plan.planner import plan


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = "Predict memory and traffic under each strategy, and choose one."
    parser.argument_default = argparse.SUPPRESS  # the defaults are those of `plan`
    add = parser.add_argument
    add("model", help="a hub name, a folder, a config.json, or a parameter count such as 7.5B")
    add("--ranks", type=int, metavar="N", help="on all hosts together (default: 1)")
    add("--memory", metavar="SIZE", help="that one rank may use, such as 80GB or 24GiB")
    add("--batch-size", type=int, metavar="N", help="of one forward pass on a rank (default: 1)")
    add("--sequence-length", "--seq-len", type=int, metavar="N", help="(default: up to 2048)")
    add("--checkpointing", action="store_true", help="blocks recompute their activations")
    add("--compute-dtype", "--dtype", metavar="DTYPE", help="bf16 (default), fp16 or fp32")
    add("--reduce-dtype", "--grad-dtype", metavar="DTYPE", help="of gradients (default: fp32)")
    add("--optimizer", metavar="NAME", help="in torch.optim, or sgd-momentum (default: adamw)")
    add("--device", metavar="KIND", help="gpu (default) or cpu")
    add("--no-shared-memory", dest="shared_memory", action="store_false", help="for CPU ranks")
    add("--hosts", type=int, metavar="N", help="with several, replicas are considered (default: 1)")
    add("--tensor-parallel", type=int, metavar="N", help="(default: where nothing simpler fits)")
    add("--json", action="store_true", help="print JSON, with sizes in bytes")


def run(options: argparse.Namespace) -> str:
    arguments = {key: value for key, value in vars(options).items() if key != "command"}
    as_json = arguments.pop("json", False)
    # Its advice is for a training run, and would bury the one line of an error.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    result = plan(**arguments)
    return json.dumps(result.to_dict(), indent=2) if as_json else str(result)
