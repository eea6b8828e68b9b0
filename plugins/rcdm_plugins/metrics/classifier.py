"""Scores from a small classifier: the shipped one for MNIST, or one trained on the user's own data."""

from pathlib import Path

import torch
from attrs import frozen
from torch import Tensor, nn
from torch.nn import functional as F

from rcdm import BadInput, Data, Reference, Space, option, seeded_torch
from rcdm.toolkit import nest, progress, rate_at, reading_tensors, under
from rcdm_plugins.metrics.features import FeatureMetric, Features, at_once, pooled, unit_images

SHIPPED = Path(__file__).with_name("mnist-classifier.safetensors")
_BATCH = 128
_SIDE = 32
_PEAK_RATE, _WARMUP = 5e-3, 19


class _Pool(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return pooled(x, 4, 4)


def network(space: Space) -> nn.Sequential:
    """Its last layer gives the logits, and the 64 numbers before that are the features."""

    def stage(inputs: int, outputs: int, stride: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]

    body = [*stage(space.shape[0], 16, 2), *stage(16, 32, 1), *stage(32, 48, 2), *stage(48, 48, 2)]
    head = [_Pool(), nn.Flatten(), nn.Linear(48 * 16, 64), nn.ReLU(), nn.Linear(64, len(space.classes))]
    return nn.Sequential(*body, *head)


def _small(x: Tensor) -> Tensor:
    return pooled(x, min(_SIDE, x.shape[2]), min(_SIDE, x.shape[3]))


def _features(name: str, space: Space, weights: Reference, device: torch.device) -> Features:
    with seeded_torch("classifier"):
        model = network(space)
    model.load_state_dict(weights)
    model = model.to(device).eval()
    body = model[:-1]
    return Features(name, lambda x: body(_small(x)), model[-1])


@frozen(kw_only=True)
class Classifier(FeatureMetric):
    """accuracy, fd_classifier, precision and recall, from a small network trained on this data's own classes."""

    steps: int = option(600, "Training steps, of 128 images each.", least=1, most=1_000_000)

    def check(self, space: Space) -> None:
        super().check(space)
        if not space.classes:
            raise BadInput("metric 'classifier' needs classes; for unlabelled images use 'pixels', 'timm' or 'fid'")

    def fit(self, data: Data, device: torch.device) -> Reference:
        space, labels = data.space, torch.tensor(data.labels)
        sizes = torch.bincount(labels[labels >= 0], minlength=len(space.classes))
        if not sizes.any():
            raise BadInput("metric 'classifier' needs labelled samples, and the data has none")
        by_class = labels.argsort(stable=True)[int((labels < 0).sum()) :]
        starts, present = sizes.cumsum(0) - sizes, sizes.nonzero()[:, 0]
        with seeded_torch("classifier", device=device), progress("Training the classifier", self.steps) as update:
            model = network(space).to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
            optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05, fused=True)
            reach = min(*space.shape[1:], _SIDE) // 14
            for step in range(self.steps):
                optimizer.param_groups[0]["lr"] = _PEAK_RATE * rate_at(step, self.steps, _WARMUP)
                classes = present[torch.randint(len(present), (_BATCH,))]  # as often as each other, as samples are
                rows = by_class[starts[classes] + torch.randint(2**62, (_BATCH,)) % sizes[classes]]
                pieces = (data.samples[some.numpy()] for some in rows.split(at_once(space)))
                x = torch.cat([_small(unit_images(piece, space, device)) for piece in pieces])
                shifted = x.roll(torch.randint(-reach, reach + 1, (2,)).tolist(), (2, 3))
                F.cross_entropy(model(shifted), classes.to(device)).backward()
                optimizer.step()
                optimizer.zero_grad()
                update(step + 1)
        return nest("classifier", model.cpu().half().state_dict())

    def features(self, space: Space, fitted: Reference, device: torch.device) -> Features:
        return _features("classifier", space, under("classifier", fitted), device)


@frozen(kw_only=True)
class MNIST(FeatureMetric):
    """accuracy, fd_mnist, precision and recall, from the shipped MNIST classifier."""

    def check(self, space: Space) -> None:
        if space.shape != (1, 28, 28) or space.classes not in ((), tuple("0123456789")):
            raise BadInput("metric 'mnist' scores grey 28×28 images of the classes 0 to 9; use 'classifier'")

    def features(self, space: Space, fitted: Reference, device: torch.device) -> Features:
        with reading_tensors(SHIPPED, "reference") as (_, tensors):
            return _features("mnist", Space(space.shape, tuple("0123456789")), under("classifier", tensors), device)
