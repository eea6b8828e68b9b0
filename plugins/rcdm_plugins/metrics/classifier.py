"""Scores from a small classifier: the shipped one for MNIST, or one trained on the user's own data."""

from pathlib import Path

import torch
from attrs import frozen
from torch import Tensor, nn
from torch.nn import functional as F

from rcdm import BadInput, Data, Reference, Space, nest, option, progress, reading_tensors, seeded_torch, under
from rcdm_plugins.metrics.features import FeatureMetric, Features, unit_images

SHIPPED = Path(__file__).with_name("mnist-classifier.safetensors")
_BATCH = 128


def network(space: Space) -> nn.Sequential:
    """Its last layer gives the logits, and the 64 numbers before that are the features."""

    def stage(inputs: int, outputs: int, stride: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]

    body = [*stage(space.shape[0], 16, 2), *stage(16, 32, 1), *stage(32, 48, 2), *stage(48, 48, 2)]
    head = [nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(48 * 16, 64), nn.ReLU(), nn.Linear(64, len(space.classes))]
    return nn.Sequential(*body, *head)


def _small(x: Tensor) -> Tensor:
    return F.adaptive_avg_pool2d(x, (min(32, x.shape[2]), min(32, x.shape[3]))) if max(x.shape[2:]) > 32 else x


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
        with seeded_torch("classifier", device=device), progress("Training the classifier", self.steps) as update:
            model = network(data.space).to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
            optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05, fused=True)
            reach = min(*data.space.shape[1:], 32) // 14
            for step in range(self.steps):
                optimizer.param_groups[0]["lr"] = 5e-3 * min((step + 1) / 20, 1 - step / self.steps)
                rows = torch.randint(len(data), (_BATCH,)).numpy()
                x = _small(unit_images(data.samples[rows], data.space, device))
                shifted = x.roll(torch.randint(-reach, reach + 1, (2,)).tolist(), (2, 3))
                F.cross_entropy(model(shifted), torch.tensor(data.labels[rows], device=device)).backward()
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
