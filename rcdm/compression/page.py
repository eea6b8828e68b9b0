"""The page that goes beside a compressed network. It holds no prompt and no path."""

import base64
import io
from collections import Counter
from functools import partial
from pathlib import Path

import jinja2
import numpy as np

from rcdm.compression.result import Compressed
from rcdm.core.drawing import figure, png
from rcdm.diagnosis.pairs import decibels

_PAIRS_SHOWN = 8
_LEAST_SIDE = 96  # pixels on the page
_LONGEST_SIDE = 512


def page_of(made: Compressed, name: str) -> bytes:
    """For an output that is called `name`."""
    template = Path(__file__).with_name("page.html").read_text(encoding="utf-8")
    page = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined).from_string(template)
    return page.render(
        name=name,
        summary=str(made),
        lines=made.loading_lines(name),
        pairs=_pairs(made) if made.pairs.pictures else [],
        curve=_embedded(_curve(made)) if made.curve else None,
        layers=made.layers,
        counts=Counter(made.layers.values()).most_common(),
    ).encode()


def _embedded(picture: bytes) -> str:
    return f"data:image/png;base64,{base64.b64encode(picture).decode()}"


def _pairs(made: Compressed) -> list[tuple[str, str, float, int]]:
    """An even spread from the worst pair to the best."""
    pairs, shown = made.pairs, []
    ranked = pairs.errors.argsort(descending=True).tolist()
    for index in dict.fromkeys(ranked[round(k * (len(ranked) - 1) / (_PAIRS_SHOWN - 1))] for k in range(_PAIRS_SHOWN)):
        healthy, ours = (_embedded(png(x[index].permute(1, 2, 0).numpy())) for x in (pairs.healthy, pairs.made))
        side = min(max(pairs.made[index].shape[-1], _LEAST_SIDE), _LONGEST_SIDE)
        shown.append((healthy, ours, decibels(float(pairs.errors[index])), side))
    return shown


def _curve(made: Compressed) -> bytes:
    out, to_megabytes = io.BytesIO(), made.parameters / 8e6
    with figure(6, 3.2, out) as drawn:
        axes = drawn.subplots()
        axes.plot([8 * size / made.parameters for size in made.curve], list(made.curve.values()), label="predicted")
        axes.plot(made.bits, made.psnr, "o", label="this file, measured")
        axes.set(xlabel="bits a parameter", ylabel="PSNR, dB")
        scales = partial(np.multiply, to_megabytes), partial(np.multiply, 1 / to_megabytes)
        top = axes.secondary_xaxis("top", functions=scales)
        top.set_xlabel("MB")
        axes.grid(color="0.92")
        axes.legend(loc="lower right")
    return out.getvalue()
