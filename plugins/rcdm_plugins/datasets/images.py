"""What the image data sets share."""

from collections.abc import Sequence

from attrs import frozen

from rcdm import BINARY, BadInput, Dataset, Space, option


@frozen(kw_only=True)
class Images(Dataset):
    binarize: bool = option(False, "Make each grey pixel a token, black or white, for the processes on tokens.")

    def image_space(self, shape: Sequence[int], classes: Sequence[str]) -> Space:
        if self.binarize and shape[0] != 1:
            raise BadInput("data.binarize needs grey images, and these are in colour")
        return Space(tuple(shape), tuple(classes), BINARY if self.binarize else ())
