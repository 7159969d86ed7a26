"""Update rules that take gradients as arguments, and their registry."""

from shardwise.functional._registry import create, lookup, register
from shardwise.functional._rules import SGD, Adadelta, Adagrad, Adam, Adamax, AdamW, RMSprop, Rprop

__all__ = [
    "SGD",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "RMSprop",
    "Rprop",
    "create",
    "lookup",
    "register",
]
