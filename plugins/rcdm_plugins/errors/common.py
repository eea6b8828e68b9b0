"""What several faults share: choosing layers, and reaching the network's own output."""

from fnmatch import fnmatchcase

from attrs import frozen
from torch import Tensor, nn

from rcdm import BadInput, ErrorModel, GaussianProcess, Model, Query, option
from rcdm.toolkit import suggest

_PRODUCTS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


@frozen(kw_only=True)
class OnValues(ErrorModel):
    def check(self, model: Model) -> None:
        if model.space.vocabulary:
            raise BadInput("it changes real numbers in the input, and this model's inputs are tokens")


@frozen(kw_only=True)
class OnLayers(ErrorModel):
    """A fault inside the network, in every layer or in those that are named."""

    layer: str | tuple[str, ...] | None = option(
        None, "Names from `named_modules()`, or their endings, with * for any text. By default every layer is hit."
    )

    def check(self, model: Model) -> None:
        self.named(model.module)

    def named(self, module: nn.Module) -> list[nn.Module]:
        """The modules that `layer` names, or the whole network."""
        if self.layer is None:
            return [module]
        modules, found = dict(module.named_modules()), list[nn.Module]()
        for pattern in (self.layer,) if isinstance(self.layer, str) else self.layer:
            names = [name for name in modules if fnmatchcase(name, pattern)]
            names = names or [name for name in modules if fnmatchcase(name, f"*.{pattern}")]
            if not names:
                raise BadInput(f"no layer is named {pattern!r}; {suggest(pattern, filter(None, modules))}")
            found += [modules[name] for name in names]
        return list(dict.fromkeys(found))

    def products(self, module: nn.Module) -> list[nn.Module]:
        """The linear layers and convolutions that are hit. A module that has none stands for itself."""
        found = list[nn.Module]()
        for top in self.named(module):
            inside: list[nn.Module] = [layer for layer in top.modules() if isinstance(layer, _PRODUCTS)]
            found += inside or [top]
        return list(dict.fromkeys(found))


def output_of(prediction: Tensor, query: Query) -> Tensor:
    """What the network itself gave, such as v, before that was turned into this prediction."""
    process = query.process
    return process.output(prediction, query.x, query.t) if isinstance(process, GaussianProcess) else prediction


def read(output: Tensor, query: Query) -> Tensor:
    """The inverse of `output_of`: the prediction that the sampler takes this output for."""
    process = query.process
    return process.predict(output, query.x, query.t) if isinstance(process, GaussianProcess) else output
