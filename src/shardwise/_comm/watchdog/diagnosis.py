"""The messages that explain a stalled or broken job."""

from collections.abc import Iterable, Mapping
from itertools import groupby
from typing import NamedTuple

from shardwise._comm.watchdog.status import (
    FailedWait,
    Kind,
    RankExit,
    Status,
    StatusSnapshot,
    Waiting,
)
from shardwise._errors import DivergenceError, RankLostError, ShardwiseError

_MOST_ROWS = 16
_MOST_RUNS = 8
_SAME_CALLS = (
    "Every rank must make the same calls in the same order: as many steps (for uneven data, use "
    "`with optimizer.join():`), and save, export and full_state_dict on all ranks."
)
_SERVING = (
    "At stage 3 a rank that waits in one serves the others only if it is a blocking call of "
    "torch.distributed over all data ranks. Put torch.distributed.barrier() before any other."
)
_SAME_CALLS_AND_MODULES = (
    f"{_SAME_CALLS} Ranks may run different modules, but all must reach each collective of the "
    f"program's own. {_SERVING}"
)


class Row(NamedTuple):
    operation: str
    step: int | None = None
    where: str = ""


def _name_ranks(ranks: Iterable[int]) -> str:
    """Such as "rank 3" or "ranks 0-2, 7"."""
    ordered = sorted(ranks)
    runs = [
        [rank for _, rank in run]
        for _, run in groupby(enumerate(ordered), lambda pair: pair[1] - pair[0])
    ]
    words = [f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs]
    more = f", ... ({len(ordered)} in all)" if len(words) > _MOST_RUNS else ""
    return f"rank{'s' * (len(ordered) > 1)} {', '.join(words[:_MOST_RUNS])}{more}"


def _table(rows: Mapping[int, Row]) -> str:
    """Ranks that are in the same place share a line. If there are too many, the odd ones stay."""
    alike: dict[Row, list[int]] = {}
    for rank in sorted(rows):
        alike.setdefault(rows[rank], []).append(rank)
    shown = sorted(
        sorted(alike, key=lambda row: len(alike[row]))[:_MOST_ROWS], key=alike.__getitem__
    )
    heads = [f"{_name_ranks(alike[row])}: {row.operation}" for row in shown]
    width = max(map(len, heads))
    lines = [
        f"  {head:{width}}  {'' if row.step is None else f'step {row.step}'}  {row.where}".rstrip()
        for head, row in zip(heads, shown, strict=True)
    ]
    if len(alike) > len(shown):
        lines.append(f"  and {len(alike) - len(shown)} more places")
    return "\n".join(lines)


def _row(status: Status | None) -> Row:
    if status is None:
        return Row("does not answer")
    for waiting in status.waits:
        if waiting.kind != Kind.BACKGROUND:
            device = " (on the device)" * (waiting.kind == Kind.DEVICE)
            return Row(waiting.label + device, status.step, waiting.where)
    return Row("busy, not waiting", status.step, status.where)


def _everyone(snapshot: StatusSnapshot) -> str:
    return _table({rank: _row(snapshot.statuses.get(rank)) for rank in range(snapshot.size)})


def divergence(
    rows: Mapping[int, Row], earlier: bool = False, notes: Mapping[int, str] | None = None
) -> DivergenceError:
    """`notes` has what each rank has done since the last host exchange, other than collectives."""
    cause = (
        "ran different collectives on their way to" if earlier else "are in different operations"
    )
    if notes and len(set(notes.values())) > 1:
        cause = "made different calls on their way to" if earlier else cause
        rows = {
            rank: row._replace(operation=f"{row.operation}, after {notes[rank]}")
            if notes[rank]
            else row
            for rank, row in rows.items()
        }
    return DivergenceError(f"The ranks {cause}:\n{_table(rows)}\n{_SAME_CALLS_AND_MODULES}")


def deadlock(snapshot: StatusSnapshot) -> DivergenceError:
    return DivergenceError(
        f"The ranks wait for each other in different operations:\n{_everyone(snapshot)}\n"
        f"{_SAME_CALLS_AND_MODULES}"
    )


def _describe_exit(ending: RankExit, step: int) -> str:
    rank, status = ending.rank, ending.status
    if status is None:
        return (
            f"Rank {rank} ended at step {step} without a word: it was killed (perhaps for lack of "
            "memory), crashed, or called os._exit."
        )
    if ending.exception is None:
        return f"Rank {rank} exited or destroyed its process group at step {status.step}."
    where = f"\n  at {status.where}" if status.where else ""
    return f"Rank {rank} ended at step {status.step} with {ending.exception}{where}"


def lost(
    ending: RankExit, others: list[int], rank: int, step: int, waiting: Waiting | None
) -> RankLostError:
    """`rank` and `step` are this process's. They stand in for the step of a silent rank."""
    lines = [_describe_exit(ending, step)]
    if others:
        lines.append(f"Also ended: {_name_ranks(others)}.")
    if waiting:
        lines += ["It was awaited here:", _table({rank: Row(waiting.label, step, waiting.where)})]
    if ending.is_clean:
        lines.append(_SAME_CALLS)
    else:
        lines.append(
            f"Look for the cause in the output of rank {ending.rank}, and resume from the latest "
            "checkpoint."
        )
    return RankLostError("\n".join(lines))


def vanished(ending: RankExit, step: int) -> str:
    return f"{_describe_exit(ending, step)} The job will fail as soon as a rank waits for it."


def _describe_stall(snapshot: StatusSnapshot, culprits: list[int]) -> str:
    """All that is known about why these ranks do not come."""
    silent = [rank for rank in culprits if rank not in snapshot.statuses]
    unreachable = {rank for status in snapshot.statuses.values() for rank in status.unreachable}
    text = _everyone(snapshot)
    if cut_off := unreachable.difference(snapshot.statuses):
        return (
            f"{text}\nPackets to {_name_ranks(cut_off)} are not acknowledged: a network link is "
            "cut, or a host is down."
        )
    if silent:
        return (
            f"{text}\nNo answer came from {_name_ranks(silent)}: stopped, in a debugger, in a long "
            "call that holds the GIL, or cut off from the network."
        )
    blocked = next((status for status, _ in snapshot.waits() if status.rank not in culprits), None)
    if blocked and any(snapshot.statuses[rank].is_ahead_of(blocked) for rank in culprits):
        return (
            f"{text}\nA rank that looks busy may be waiting for a collective or message of the "
            f"program's own, which it has issued and rank {blocked.rank} has not. {_SERVING}"
        )
    return text


def slow(snapshot: StatusSnapshot, culprits: list[int], seconds: float, timeout: float) -> str:
    return (
        f"The job has waited {seconds:.0f} s for {_name_ranks(culprits)}:\n"
        f"{_describe_stall(snapshot, culprits)}\n"
        f"Shardwise's operations wait up to {timeout:g} s; see init(timeout=...)."
    )


def unwatched_pause(label: str, seconds: float) -> str:
    return (
        f"This rank has waited {seconds:.0f} s for the others to call {label}. If some have made "
        "this collective in another way (functional, compiled or on a thread), only the watchdog "
        "can end the wait. Make it in the same way on every rank, or drop init(watchdog=False)."
    )


def given_up(
    rank: int, step: int, failure: FailedWait, timeout: float, snapshot: StatusSnapshot | None
) -> RankLostError:
    """For a wait that failed although no rank is known to have ended."""
    waiting, suspects = failure.waiting, [] if failure.peer is None else [failure.peer]
    if snapshot and (failure.timed_out or not suspects):
        suspects = snapshot.culprits([waiting]) or suspects
    whom = _name_ranks(suspects) if suspects else "the others"
    if failure.timed_out:
        head = f"Rank {rank} waited {timeout:g} s for {whom} at step {step}"
        remedy = "If that is only slow, raise init(timeout=...)."
    elif failure.exception:
        head = f"Rank {rank} failed at step {step} with {failure.exception}\nIt was raised in"
        remedy = (
            "The error is the device's or its backend's. NCCL_DEBUG=INFO says more about NCCL's, "
            "and CUDA_LAUNCH_BLOCKING=1 finds the line behind a CUDA error."
        )
    else:
        head = f"Rank {rank} lost its connection to {whom} at step {step}"
        remedy = "Check the network and the output of the other ranks."
    own = {rank: Row(waiting.label, step, waiting.where)}
    snapshot = snapshot if failure.timed_out or not failure.exception else None
    return RankLostError(
        f"{head}:\n{_describe_stall(snapshot, suspects) if snapshot else _table(own)}\n{remedy}"
    )


def fault_in(snapshot: StatusSnapshot, stall: float, timeout: float) -> ShardwiseError | None:
    """Why the job cannot go on, if the statuses show that."""
    if marks := snapshot.differing_marks():
        rows = {rank: Row(mark.label, mark.step, mark.where) for rank, mark in marks.items()}
        return divergence(rows, earlier=True)
    if snapshot.has_cycle(stall):
        return deadlock(snapshot)
    failures = [(status, status.failure) for status in snapshot.statuses.values() if status.failure]
    failures += [
        (status, FailedWait(waiting, None, True))
        for status, waiting in snapshot.waits()
        if waiting.kind == Kind.DEVICE and waiting.seconds >= timeout and snapshot.missing(waiting)
    ]
    if not failures:
        return None
    status, failure = max(failures, key=lambda pair: pair[1].timed_out)  # the others may follow
    return given_up(status.rank, status.step, failure, timeout, snapshot)
