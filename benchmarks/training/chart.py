"""Step time and peak memory of each engine, side by side."""

from pathlib import Path

from benchmarks.training import report

OURS, PEERS = "#1f6fb2", "#a5a9ad"


def draw(results: report.Results, ours: list[str], title: str, path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 1.2 + 0.28 * len(results)), layout="constrained")
    figure.suptitle(title, fontsize="medium")
    measures = {
        "seconds a step": [report.median_seconds(runs) for runs in results.values()],
        "peak GiB, all ranks": [report.median_peak(runs) / 2**30 for runs in results.values()],
    }
    colours = [OURS if engine in ours else PEERS for engine in results]
    for axes, label in zip(figure.subplots(1, 2, sharey=True), measures, strict=True):
        axes.bar_label(axes.barh(list(results), measures[label], color=colours), fmt=" %.2f")
        axes.set_xlabel(f"{label} (less is better)")
        axes.margins(x=0.12)
        axes.spines[["top", "right"]].set_visible(False)
    axes.invert_yaxis()
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)
