"""Compare the engines' runs, and lay them out as Markdown tables."""

import math
import statistics
from collections.abc import Iterator, Sequence

from benchmarks.training.job import Run

Results = dict[str, list[Run]]  # for each engine, a run a round


def median_seconds(runs: Sequence[Run]) -> float:
    return statistics.median(seconds for run in runs for seconds in run.step_seconds)


def median_peak(runs: Sequence[Run]) -> float:
    return statistics.median(run.peak_bytes for run in runs)


def loss_gap(runs: Sequence[Run], reference: Run) -> float:
    """The largest relative difference over all rounds, ranks and steps; infinite for a NaN."""
    gaps = [
        abs(loss - expected) / expected
        for run in runs
        for rank, expected_rank in _comparable(run, reference)
        for loss, expected in zip(rank, expected_rank, strict=True)
    ]
    return math.inf if any(map(math.isnan, gaps)) else max(gaps)


def _comparable(*runs: Run) -> Iterator[tuple[list[float], ...]]:
    """Rank by rank; or, beside one process with all the data, the mean over the ranks."""
    losses = [run.losses for run in runs]
    if len(set(map(len, losses))) > 1:
        losses = [[list(map(statistics.fmean, zip(*each, strict=True)))] for each in losses]
    return zip(*losses, strict=True)


def measurements(results: Results, gaps: dict[str, float]) -> str:
    rows = []
    for engine, runs in results.items():
        by_round = [median_seconds([run]) for run in runs]
        rows.append(
            [
                engine,
                f"{median_seconds(runs):.3f}",
                f"{min(by_round):.3f}-{max(by_round):.3f}" if len(runs) > 1 else "",
                f"{median_peak(runs) / 2**30:.3f}",
                f"{runs[0].losses[0][-1]:.4f}",
                f"{gaps[engine]:.0e}",
            ]
        )
    return table(["engine", "s/step", "over rounds", "peak GiB", "last loss", "loss gap"], rows)


def ratios(results: Results, ours: Sequence[str], peers: Sequence[str], paired: bool) -> str:
    """Of steps that were taken in turn, the median ratio and the range; else that of medians."""

    def speed(own: list[Run], theirs: list[Run]) -> str:
        if not paired:
            return f"{median_seconds(theirs) / median_seconds(own):.2f}x"
        each = [
            their_seconds / seconds
            for run, their_run in zip(own, theirs, strict=True)
            for seconds, their_seconds in zip(run.step_seconds, their_run.step_seconds, strict=True)
        ]
        return f"{statistics.median(each):.2f}x ({min(each):.2f}-{max(each):.2f})"

    def compare(engine: str, peer: str) -> str:
        memory = median_peak(results[engine]) / median_peak(results[peer])
        return f"{speed(results[engine], results[peer])}, {memory:.2f}x"

    rows = [[engine, *(compare(engine, peer) for peer in peers)] for engine in ours]
    return table(["speed, memory against", *peers], rows)


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Columns with no values are left out."""
    columns = [column for column in zip(header, *rows, strict=True) if any(column[1:])]
    padded = []
    for title, *cells in columns:
        width = max(map(len, [title, *cells]))
        padded.append([cell.ljust(width) for cell in (title, "-" * width, *cells)])
    return "\n".join(f"| {' | '.join(line)} |" for line in zip(*padded, strict=True))
