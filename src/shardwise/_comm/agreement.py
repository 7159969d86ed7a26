"""Checks that make every rank raise the same error, or none."""

import contextlib
import hashlib
import pickle
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import Any

from shardwise._comm.group import Group
from shardwise._errors import DivergenceError, ShardwiseError

Facts = Sequence[tuple[str, str]]  # a subject, and what this rank has for it


def digest(facts: object) -> str:
    return hashlib.blake2b(repr(facts).encode(), digest_size=8).hexdigest()


def require_same(group: Group, label: str, facts: Facts, remedy: str) -> None:
    """Name the first fact on which a rank differs from rank 0."""
    if len(group.all_gather_object(label, digest(facts)).distinct) > 1:
        explain_difference(group, label, facts, remedy)


def explain_difference(group: Group, label: str, facts: Facts, remedy: str) -> None:
    """The second half of `require_same`, for callers that have compared the digests."""
    for row in zip_longest(*group.all_gather_object(label, facts), fillvalue=("", "nothing more")):
        for rank, (subject, value) in enumerate(row):
            if (subject, value) != tuple(row[0]):
                first_subject, first_value = row[0]
                theirs = value if subject == first_subject else f"{subject} {value}".strip()
                raise DivergenceError(
                    f"Ranks differ in {first_subject or subject}: rank 0 has {first_value}, "
                    f"rank {rank} has {theirs}. {remedy}"
                )


def gather_values(group: Group, label: str, value: object, to: int) -> list[Any]:
    """Every rank's value on rank `to`; an empty list on the others."""
    group.all_gather_object(label)  # the other replicas too
    return [pickle.loads(each) for each in group.gather(label, pickle.dumps(value), to)]


@contextlib.contextmanager
def failing_together(group: Group, label: str) -> Iterator[None]:
    """Raise a `ShardwiseError` from a block without collectives on the other ranks too."""
    try:
        yield
    except ShardwiseError as error:
        group.all_gather_object(label, error)
        raise
    failures = group.all_gather_object(label)
    for failure in failures.distinct:
        if failure is not None:
            raise type(failure)(f"On rank {failures.index(failure)}: {failure}")
