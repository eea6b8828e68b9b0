"""The picture of a diagnosis."""

import io

from matplotlib.figure import SubFigure

from rcdm.core.drawing import figure
from rcdm.diagnosis.pairs import Pairs, decibels

_WORST = 6


def picture(title: str, curves: dict[str, dict[float, float]], pairs: Pairs | None) -> bytes:
    out, shown = io.BytesIO(), pairs if pairs and pairs.pictures else None
    with figure(6, 5.6 if shown else 3.2, out) as drawn:
        panels = drawn.subfigures(2 if shown else 1, squeeze=False, height_ratios=[4, 3] if shown else None)[:, 0]
        axes = panels[0].subplots()
        for name, curve in curves.items():
            times = sorted(curve)
            axes.plot(times, [curve[t] for t in times], ":" if "rounding" in name else ".-", label=name)
        # Errors grow by orders of magnitude as the noise fades. A blind offset has a sign, and is drawn as it is.
        if curves and all(value > 0 for curve in curves.values() for value in curve.values()):
            axes.set_yscale("log")
            axes.yaxis.set_major_formatter("{x:g}")
            axes.yaxis.set_minor_formatter("")
        else:
            axes.axhline(0, color="0.8", zorder=0)
        axes.set(xlim=(1.02, -0.02), xlabel="t, from noise to data", ylabel="error in the prediction")
        axes.set_title(title, loc="left")
        if curves:
            panels[0].legend(loc="outside lower center", ncols=2)
        if shown:
            _worst_pairs(panels[1], shown)
    return out.getvalue()


def _worst_pairs(panel: SubFigure, pairs: Pairs) -> None:
    worst = pairs.errors.argsort(descending=True)[:_WORST].tolist()
    grid = panel.subplots(2, len(worst), squeeze=False)
    panel.suptitle("The worst pairs", x=0.02, ha="left")
    for row, name, samples in zip(grid, ("healthy", "this one"), (pairs.healthy, pairs.made), strict=True):
        row[0].set_ylabel(name)
        for axes, index in zip(row, worst, strict=True):
            axes.imshow(samples[index].expand(3, -1, -1).permute(1, 2, 0).numpy(), interpolation="antialiased")
            axes.set(xticks=[], yticks=[])
            axes.spines[:].set_visible(False)
    for axes, index in zip(grid[1], worst, strict=True):
        axes.set_xlabel(f"{decibels(float(pairs.errors[index])):.1f} dB")
