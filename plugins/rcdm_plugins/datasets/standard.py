"""torchvision's data sets."""

from pathlib import Path
from typing import ClassVar

import numpy as np
from attrs import frozen

from rcdm import BadInput, Data, Space, option
from rcdm_plugins.datasets.images import Images


@frozen(kw_only=True)
class Standard(Images):
    source: ClassVar[str]
    shape: ClassVar[tuple[int, int, int]] = (1, 28, 28)
    classes: ClassVar[tuple[str, ...]]

    root: Path = option(Path("~/.cache/rcdm").expanduser(), "Where torchvision keeps the files.")
    download: bool = option(True, "Fetch the files if they are missing.")

    def space(self) -> Space:
        return self.image_space(self.shape, self.classes)

    def load(self, cache: Path) -> Data:
        import torchvision  # slow to import, and not needed to check a recipe

        try:
            found = getattr(torchvision.datasets, self.source)(self.root, download=self.download)
        except (RuntimeError, OSError, EOFError, AssertionError) as error:
            how = "could not be downloaded" if self.download else "data.download is false"
            raise BadInput(f"{self.source} is missing or damaged under {self.root}, and {how}: {error}") from error
        samples = np.asarray(found.data).reshape(-1, *self.shape[1:], self.shape[0])
        return Data(self.space(), samples, np.asarray(found.targets, dtype=np.int64))


@frozen(kw_only=True)
class MNIST(Standard):
    """Handwritten digits (LeCun, Cortes and Burges)."""

    source = "MNIST"
    classes = tuple("0123456789")

    def metrics(self, space: Space) -> tuple[str, ...]:
        return "mnist", "psnr"


@frozen(kw_only=True)
class FashionMNIST(Standard):
    """Grey pictures of clothes (Xiao, Rasul and Vollgraf)."""

    source = "FashionMNIST"
    classes = ("top", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "ankle boot")


@frozen(kw_only=True)
class CIFAR10(Standard):
    """Colour photographs, 32 pixels a side (Krizhevsky, Nair and Hinton)."""

    source = "CIFAR10"
    shape = (3, 32, 32)
    classes = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
