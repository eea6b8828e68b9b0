"""The exact denoiser of a Gaussian mixture."""

import torch
from attrs import evolve, frozen
from torch import Tensor, nn

from rcdm import BadInput, Data, GaussianProcess, Model, Noise, Pretrained, Process, Space, Summary, option, per_sample
from rcdm.registry import get_metric
from rcdm.toolkit import precise


@frozen(kw_only=True)
class Mixture(Pretrained):
    """The exact denoiser of a Gaussian mixture: a network with no error of its own, as an oracle."""

    shape: tuple[int, ...] = option((1, 8, 8), "The shape of a sample.", least=1, most=1024)
    classes: int = option(4, "Classes.", least=1, most=1000)
    components: int = option(2, "Equally likely components in each class.", least=1, most=1000)
    std: float = option(0.1, "Each component's standard deviation.", above=0)
    seed: int = option(0, "Chooses the components' means, between −0.6 and 0.6.")

    @property
    def means(self) -> Tensor:
        """`(classes · components, *shape)`. Component j belongs to class j mod `classes`."""
        return 1.2 * Noise.seeded(self.seed, self.classes * self.components).fork("means").uniform(self.shape) - 0.6

    def load(self, process: Process) -> Model:
        if not isinstance(process, GaussianProcess):
            raise BadInput(f"the mixture's denoiser is exact for Gaussian noise, not for process {process.name!r}")
        space, means, count = Space(self.shape, tuple(map(str, range(self.classes)))), self.means, 2048
        component = torch.arange(count) % len(means)
        x = means[component] + self.std * Noise.seeded(self.seed, count).fork("data").normal(self.shape)
        data = Data(space, space.decode(x), (component % self.classes).numpy())
        process = evolve(process, target="x0").on(space, Summary.of(data))
        metrics = (
            (get_metric("classifier", steps=100), get_metric("psnr")) if space.is_image else (get_metric("pixels"),)
        )
        return Model(_Denoiser(means, self.std, process), process, True, self, metrics=metrics, data=data)


class _Denoiser(nn.Module):
    def __init__(self, means: Tensor, std: float, process: GaussianProcess) -> None:
        super().__init__()
        self.means = nn.Parameter(means.flatten(1), requires_grad=False)
        self.variance, self.process = std**2, process

    def forward(self, inputs: Tensor, t: Tensor, y: Tensor) -> Tensor:
        alpha, sigma = (scale[:, None] for scale in self.process.coefficients(precise(t)))
        x, means = precise(inputs.flatten(1)) * alpha.hypot(sigma), precise(self.means)
        total = alpha**2 * self.variance + sigma**2
        weights = torch.where(per_sample(y.any(1), y), y.clamp(min=0), 1).repeat(1, len(means) // y.shape[1])
        prior = precise(weights).log().clamp(min=-1e6)
        centre = (prior + alpha * (x @ means.T - alpha * means.square().sum(1) / 2) / total).softmax(1) @ means
        return (centre + alpha * self.variance / total * (x - alpha * centre)).float().to(inputs.device).view_as(inputs)
