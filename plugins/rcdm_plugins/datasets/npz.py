"""Images in a NumPy archive."""

import zipfile
import zlib
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np
from attrs import frozen

from rcdm import BadInput, Data, Space, option, suggest
from rcdm_plugins.datasets.images import Images

_IMAGE_KEYS = ("images", "x_train", "train_images", "train_x", "x", "imgs", "data", "arr_0")
_LABEL_KEYS = ("labels", "y_train", "train_labels", "train_y", "y", "targets", "target", "label", "arr_1")
_CHANNELS = (1, 3, 4)


@frozen(kw_only=True)
class Npz(Images):
    """Images, and labels if there are any, in an .npz file. An ambiguous file is refused, with the option to set."""

    path: Path = option(doc="The file.")
    images: str | None = option(None, "The array of images; by default `images`, `x_train`, `x` and the like.")
    labels: str | None = option(None, "The array of labels, or 'none'; by default `labels`, `y_train`, `y` and so on.")
    layout: Literal["NHWC", "NCHW", "NHW"] | None = option(None, "The order of the axes.")
    range: tuple[float, float] | None = option(None, "The values of black and white.")
    classes: tuple[str, ...] = option((), "Names for the labels, in sorted order.")

    def space(self) -> Space:
        return self._data.space

    def load(self, cache: Path) -> Data:
        return self._data

    @cached_property
    def _data(self) -> Data:
        try:
            with self.path.open("rb") as stream, np.lib.npyio.NpzFile(stream, allow_pickle=False) as file:
                key = self._key(file.files, "images", self.images, _IMAGE_KEYS) or self._only(
                    [name for name in file.files if file[name].ndim > 2] or file.files, "images"
                )
                raw = file[key]
                others = [name for name in file.files if name != key]
                label_key = None if self.labels == "none" else self._key(others, "labels", self.labels, _LABEL_KEYS)
                if label_key is None and self.labels is None:
                    fitting = [name for name in others if file[name].shape[:1] == raw.shape[:1]]
                    label_key = self._only(fitting, "labels") if fitting else None
                given = None if label_key is None else file[label_key]
            pixels = self._bytes(self._channels_last(raw))
            names, labels = self._classes(given, len(pixels))
            return Data(self.image_space((pixels.shape[3], *pixels.shape[1:3]), names), pixels, labels)
        except OSError as error:
            raise BadInput(f"{self.path}: {error.strerror}") from error
        except (zipfile.BadZipFile, zlib.error, EOFError) as error:
            raise BadInput(f"{self.path} is truncated, or not an .npz file") from error
        except ValueError as error:
            problem = "it holds Python objects, which rcdm never unpickles" if "allow_pickle" in str(error) else error
            raise BadInput(f"{self.path}: {problem}") from error

    def _key(self, keys: Sequence[str], what: str, chosen: str | None, usual: Sequence[str]) -> str | None:
        if chosen is not None and chosen not in keys:
            raise BadInput(f"no array is named {chosen!r}; {suggest(chosen, keys)}")
        found = [key for key in keys if key.lower() in usual]
        return chosen or (self._only(found, what) if found else None)

    def _only(self, keys: Sequence[str], what: str) -> str:
        if len(keys) != 1:
            raise BadInput(f"which of the arrays {list(keys)} holds the {what}? Set data.{what}")
        return keys[0]

    def _channels_last(self, x: np.ndarray) -> np.ndarray:
        fits = {
            "NHW": x.ndim == 3 and (self.layout is not None or x.shape[2] not in _CHANNELS),
            "NHWC": x.ndim == 4 and x.shape[3] in _CHANNELS,
            "NCHW": x.ndim == 4 and x.shape[1] in _CHANNELS,
        }
        layouts = [layout for layout, fit in fits.items() if fit and self.layout in (None, layout)]
        if x.ndim == 3 and not fits["NHW"]:
            raise BadInput(
                f"shape {x.shape} could be one picture, or many narrow ones; if many, set data.layout = 'NHW'"
            )
        if len(layouts) > 1:
            raise BadInput(f"images of shape {x.shape} could be NHWC or NCHW; set data.layout")
        if not layouts or not x.size or x.dtype.kind not in "biuf":
            raise BadInput(
                f"an array of {x.dtype} and shape {x.shape} is not {self.layout or 'NHW, NHWC or NCHW'} images"
            )
        return x[..., None] if layouts == ["NHW"] else x.transpose(0, 2, 3, 1) if layouts == ["NCHW"] else x

    def _range(self, x: np.ndarray) -> tuple[float, float]:
        low, high = float(x.min()), float(x.max())
        if self.range:
            if self.range[0] <= low <= high <= self.range[1] and self.range[0] < self.range[1]:
                return self.range
            raise BadInput(f"values run from {low:g} to {high:g}, outside data.range {list(self.range)}")
        # Each usual range is recognised only by data that reaches well into it, and beyond the smaller ones.
        for black, white, darkest, lightest in (
            (0, 1, 1, 0),
            (-1, 1, -0.5, 0),
            (0, 255, 255, 64),
            (0, 65535, 65535, 16384),
        ):
            if black - 1e-4 <= low <= darkest and lightest <= high <= white + 1e-4:
                return black, white
        if x.dtype == np.uint8:
            return 0, 255
        raise BadInput(f"values run from {low:g} to {high:g}, so black and white are unclear; set data.range")

    def _bytes(self, x: np.ndarray) -> np.ndarray:
        black, white = self._range(x)
        pixels = np.empty((*x.shape[:3], min(x.shape[3], 3)), np.uint8)
        for start in range(0, len(x), 1024):
            unit = (x[start : start + 1024].astype(np.float32) - black) / (white - black)
            if x.shape[3] == 4:
                unit = 1 - unit[..., 3:] * (1 - unit[..., :3])  # over white, as in a folder of images
            pixels[start : start + 1024] = (255 * unit).round().clip(0, 255)
        return pixels

    def _classes(self, given: np.ndarray | None, count: int) -> tuple[Sequence[str], np.ndarray]:
        if given is None:
            return (), np.full(count, -1, np.int64)
        if given.ndim == 2 and given.shape[1] > 1 and np.isin(given, (0, 1)).all() and (given.sum(1) == 1).all():
            given = given.argmax(1)
        if given.shape not in ((count,), (count, 1)):
            raise BadInput(
                f"labels of shape {given.shape} are not one label, or one-hot row, for each of {count} images"
            )
        if given.dtype.kind == "f" and not (given == given.round()).all():
            raise BadInput("the labels are not whole numbers or names; set data.labels")
        values, labels = np.unique(given.astype(str if given.dtype.kind in "US" else np.int64), return_inverse=True)
        if self.classes and len(self.classes) != len(values):
            raise BadInput(f"data.classes names {len(self.classes)} classes, and the file has {len(values)}")
        return self.classes or [str(value) for value in values], labels.reshape(-1).astype(np.int64)
