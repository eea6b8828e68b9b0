"""Images in a NumPy archive."""

import re
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np
from attrs import frozen

from rcdm import BadInput, Data, Space, batches, option
from rcdm.toolkit import suggest
from rcdm_plugins.datasets import labels as naming
from rcdm_plugins.datasets import ranges
from rcdm_plugins.datasets.images import Images

_IMAGE_KEYS = ("images", "x_train", "train_images", "train_x", "x", "imgs", "data", "arr_0")
_LABEL_KEYS = ("labels", "y_train", "train_labels", "train_y", "y", "targets", "target", "label")
_LABEL_LIKE = re.compile(r"label|lbl|class|categor|kind|^arr_1$", re.IGNORECASE)
_FILE_NAME = re.compile(r"\.(png|jpe?g|tiff?|bmp|gif|webp|npy|dcm)$", re.IGNORECASE)
_NUMBERS_AT_ONCE = 2**24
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
                    [name for name, x in _arrays(file, file.files) if x.ndim > 2] or file.files, "images"
                )
                stacked = self._channels_last(file[key])
                label_key = self._label_key(file, [name for name in file.files if name != key], len(stacked))
                given = None if label_key is None else file[label_key]
            pixels = self._bytes(stacked)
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

    def _label_key(self, file: Mapping[str, np.ndarray], others: Sequence[str], count: int) -> str | None:
        """An array's length does not make it the labels: its name must say so too."""
        if self.labels == "none":
            return None
        if key := self._key(others, "labels", self.labels, _LABEL_KEYS):
            return key
        possible = [name for name, x in _arrays(file, others) if _could_be_labels(x, count)]
        named = [name for name in possible if _LABEL_LIKE.search(name)]
        if possible and len(named) != 1:
            raise BadInput(f"does one of the arrays {possible} hold the labels? Set data.labels to it, or to 'none'")
        return named[0] if named else None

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

    def _bytes(self, x: np.ndarray) -> np.ndarray:
        black, white = ranges.black_and_white(float(x.min()), float(x.max()), x.dtype, self.range)
        pixels = np.empty((*x.shape[:3], min(x.shape[3], 3)), np.uint8)
        for part in batches(len(x), max(1, _NUMBERS_AT_ONCE // x[0].size)):
            unit = ranges.unit(x[part.start : part.stop], black, white)
            if x.shape[3] == 4:
                unit = 1 - unit[..., 3:] * (1 - unit[..., :3])  # over white, as in a folder of images
            pixels[part.start : part.stop] = (255 * unit).round()
        return pixels

    def _classes(self, given: np.ndarray | None, count: int) -> tuple[Sequence[str], np.ndarray]:
        if given is None:
            return (), np.full(count, -1, np.int64)
        if _is_one_hot(given):
            given = np.where(given.any(1), given.argmax(1), -1)
        if given.shape not in ((count,), (count, 1)):
            raise BadInput(
                f"labels of shape {given.shape} are not one label, or one-hot row, for each of {count} images; "
                "set data.labels to another array, or to 'none'"
            )
        values, inverse = np.unique(given.reshape(-1), return_inverse=True)
        spelled = _spelled(values)
        if any(map(_FILE_NAME.search, spelled)) and self.labels is None:
            raise BadInput("the labels look like file names; set data.labels to another array, or to 'none'")
        if given.dtype.kind in "if" and len(self.classes) == len(values):
            return self.classes, inverse.astype(np.int64)  # each number has a name, even a negative one
        names, labels = naming.classes_of(spelled, "data.labels, or name every value with data.classes")
        if self.classes and len(self.classes) != len(names):
            raise BadInput(f"data.classes names {len(self.classes)} classes, and the file has {len(names)}")
        return self.classes or names, labels[inverse]


def _arrays(file: Mapping[str, np.ndarray], names: Sequence[str]) -> Iterator[tuple[str, np.ndarray]]:
    """The arrays that hold no Python objects, unless one that does is named like labels."""
    for name in names:
        try:
            yield name, np.asarray(file[name])
        except ValueError:
            if _LABEL_LIKE.search(name):
                raise


def _is_one_hot(x: np.ndarray) -> bool:
    rows = x.ndim == 2 and x.shape[1] > 1 and x.dtype.kind in "biuf"
    return rows and bool(((x == 0) | (x == 1)).all() and (x.sum(1) <= 1).all())


def _spelled(values: np.ndarray) -> list[str]:
    if values.dtype.kind == "S":
        return [value.decode() for value in values.tolist()]
    return [str(int(value) if isinstance(value, bool) else value) for value in values.tolist()]


def _could_be_labels(x: np.ndarray, count: int) -> bool:
    """File names, running numbers and measurements cannot."""
    if x.shape not in ((count,), (count, 1)):
        return x.shape[:1] == (count,) and _is_one_hot(x)
    if x.dtype.kind in "US":
        return not any(map(_FILE_NAME.search, _spelled(x.reshape(-1)))) and len(np.unique(x)) < count
    return x.dtype.kind in "biuf" and len(np.unique(x)) < count and not (x % 1 > 0).any()
