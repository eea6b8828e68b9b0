"""Plans of whole-number codes for the peers of benchmarks/compress.py, their bytes, and plain GPTQ as a baseline.

A peer that writes no file that diffusers loads is counted as a safetensors file, header and all, of: its codes, packed
with no waste; a 16-bit scale for each group; a zero point as wide as a code, if it has one; and 16 bits for each value
of a low-rank term, a smoothing vector, a bias, a norm, or a layer that it leaves alone. It is run in float32.
"""

import copy
import functools
import json
import math
from collections.abc import Callable, Iterator, Mapping

import torch
import torch.nn.functional as F
from attrs import frozen
from compress_subjects import Subject
from torch import Tensor, nn

BITS, GROUPS = range(2, 9), (16, 32, 64, 128, 256)
PROTECTIONS = ("no", "outer", "outer and modulation")
_CLIPS = (1.0, 0.9, 0.8, 0.7, 0.6)
_POSITIONS, _BLOCK, _GROUP = 32, 128, 128


@frozen
class Codes:
    """A scale for each `group` of input channels, or for each row of a linear layer that is narrower."""

    bits: int
    group: int
    zero_point: bool = False

    def tensors(self, shape: torch.Size) -> dict[str, int]:
        groups = shape.numel() // shape[1] * math.ceil(shape[1] / self.group)
        sizes = {"weight": math.ceil(shape.numel() * self.bits / 8), "scale": 2 * groups}
        return sizes | ({"zero": math.ceil(groups * self.bits / 8)} if self.zero_point else {})

    def ranges(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        """Each weight's step, and the code of zero, with each group clipped where its squared error is least."""
        channels_last, top = weight.movedim(1, -1), 2**self.bits - 1
        group = min(self.group, weight.shape[1])
        x = F.pad(channels_last, (0, -weight.shape[1] % group)).unflatten(-1, (-1, group))
        low, high = x.amin(-1, keepdim=True).clamp(max=0), x.amax(-1, keepdim=True).clamp(min=0)
        span = (high - low if self.zero_point else 2 * torch.maximum(high, -low)).clamp(min=1e-8)
        zero = (-low / span * top).round() if self.zero_point else torch.full_like(span, 2 ** (self.bits - 1))
        steps = torch.stack([span * clip / top for clip in _CLIPS])
        errors = torch.stack([(self.rounded(x, step, zero) - x).square().sum(-1, keepdim=True) for step in steps])
        step = steps.gather(0, errors.min(0, keepdim=True).indices)[0]
        step, zero = (y.expand_as(x).flatten(-2)[..., : weight.shape[1]].movedim(-1, 1) for y in (step, zero))
        return step, zero

    def rounded(self, x: Tensor, step: Tensor, zero: Tensor) -> Tensor:
        return ((x / step).round_().add_(zero).clamp_(0, 2**self.bits - 1).sub_(zero)).mul_(step)

    def nearest(self, weight: Tensor) -> Tensor:
        return self.rounded(weight, *self.ranges(weight))


Plan = Mapping[str, Codes]


@frozen(eq=False)
class Candidate:
    """One setting of a peer. Its `name` tells it from the peer's other settings on that subject."""

    name: str
    bytes: int
    build: Callable[[], nn.Module]

    @classmethod
    def of(cls, name: str, size: int, build: Callable[[], nn.Module]) -> "Candidate":
        return cls(name, size, functools.cache(build))


Judge = Callable[[Candidate], float]
"""A candidate's merit on the tuning pictures."""


def layers_in(network: nn.Module) -> dict[str, nn.Module]:
    return {name: x for name, x in network.named_modules() if isinstance(x, nn.Linear | nn.Conv2d)}


def protected(network: nn.Module, protection: str) -> list[str]:
    """The layers that users keep more precise: those outside the blocks, and those that see only the timestep."""
    modulation = ("norm", "time_emb") if "modulation" in protection else ()
    chosen = (x for x in layers_in(network) if "block" not in x or any(word in x for word in modulation))
    return list(chosen) if protection != "no" else []


def file_size(sizes: Mapping[str, int]) -> int:
    """Of a safetensors file whose tensors have these bytes."""
    header, end = {}, 0
    for name, size in sizes.items():
        header[name], end = {"dtype": "U8", "shape": [size], "data_offsets": [end, end + size]}, end + size
    return 8 + len(json.dumps(header, separators=(",", ":"))) + end


def size_of(network: nn.Module, plan: Plan, smoothed: bool = False, ranks: Mapping[str, int] | None = None) -> int:
    tensors = network.state_dict()
    sizes = {name: 2 * x.numel() for name, x in tensors.items()}
    for name, codes in plan.items():
        shape = tensors[f"{name}.weight"].shape
        own = codes.tensors(shape) | ({"smooth": 2 * shape[1]} if smoothed else {})
        if rank := (ranks or {}).get(name):
            own |= {"up": 2 * rank * shape[0], "down": 2 * rank * shape[1]}
        sizes |= {f"{name}.{key}": size for key, size in own.items()}
    return file_size(sizes)


def uniform_plans(network: nn.Module, fits: Callable[[Plan], bool], zero_point: bool) -> Iterator[tuple[str, Plan]]:
    """For each way to protect layers at 8 bits: the two most bits that fit, each with the smallest groups that fit."""
    for protection in PROTECTIONS:
        found, precise = 0, dict.fromkeys(protected(network, protection), Codes(8, GROUPS[-1]))
        for bits in reversed(BITS):
            plans = {
                group: dict.fromkeys(layers_in(network), Codes(bits, group, zero_point)) | precise for group in GROUPS
            }
            if found < 2 and (group := next((group for group in GROUPS if fits(plans[group])), None)):
                found += 1
                yield f"{'u' * zero_point}int{bits} in groups of {group}, {protection} layers at 8 bits", plans[group]


def with_weights(network: nn.Module, plan: Plan, weight_of: Callable[[str, Tensor], Tensor]) -> nn.Module:
    network = copy.deepcopy(network)
    for name in plan:
        weight = network.get_parameter(f"{name}.weight")
        weight.data = weight_of(name, weight.data).contiguous()
    return network


def by_nearest(network: nn.Module, name: str, plan: Plan) -> Candidate:
    build = functools.partial(with_weights, network, plan, lambda layer, weight: plan[layer].nearest(weight))
    return Candidate.of(f"nearest, {name}", size_of(network, plan), build)


def random_projection(output: Tensor) -> Tensor:
    """A loss whose squared gradients measure how far an error inside the network moves its answer."""
    return (output * torch.randn_like(output)).sum()


def _rows(layer: nn.Module, x: Tensor) -> Tensor:
    """The inputs that a layer's matrix multiplies. Of a convolution's positions, a random few are taken."""
    if not isinstance(layer, nn.Conv2d):
        return x.flatten(0, -2)
    (height, width), (down, across) = layer.kernel_size, layer.stride
    patches = F.pad(x, [layer.padding[1]] * 2 + [layer.padding[0]] * 2).unfold(2, height, down).unfold(3, width, across)
    places = torch.randperm(patches.shape[2] * patches.shape[3])[:_POSITIONS]
    return patches[:, :, places // patches.shape[3], places % patches.shape[3]].transpose(1, 2).flatten(0, 1).flatten(1)


@functools.lru_cache(1)
def _statistics(subject: Subject) -> tuple[dict[str, Tensor], dict[str, dict[int, float]]]:
    """Each layer's H = E[x xᵀ], and its harm at each number of bits: Σ g² × Σ Δ² diag(H), for the nearest codes."""
    network = copy.deepcopy(subject.network).requires_grad_(True)
    layers, calls = layers_in(network), subject.calibration
    grams = {name: torch.zeros(x.weight[0].numel(), x.weight[0].numel()) for name, x in layers.items()}
    counts, outputs, gains = dict.fromkeys(layers, 0), [], dict.fromkeys(layers, 0.0)

    def record(name: str, layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
        rows = _rows(layer, inputs[0].detach())
        grams[name].addmm_(rows.T, rows)
        counts[name] += len(rows)
        outputs.append((name, output))

    for name, layer in layers.items():
        layer.register_forward_hook(functools.partial(record, name))
    torch.manual_seed(0)
    for place, (args, kwargs) in enumerate(calls):
        with torch.set_grad_enabled(place < subject.scored_calls):
            loss = random_projection(network(*args, **kwargs)[0])
        if loss.requires_grad:
            gradients = torch.autograd.grad(loss, [x for _, x in outputs], materialize_grads=True)
            for (name, _), gradient in zip(outputs, gradients, strict=True):
                gains[name] += float(gradient.square().sum()) / len(layers[name].weight)
        outputs.clear()
    harms = {}
    for name, layer in layers.items():
        weight, diagonal = layer.weight.detach(), grams[name].div_(counts[name]).diagonal()
        errors = {bits: (Codes(bits, _GROUP, True).nearest(weight) - weight).flatten(1) for bits in BITS}
        harms[name] = {bits: gains[name] * float(x.square().sum(0) @ diagonal) for bits, x in errors.items()}
    return grams, harms


def mixed_plan(subject: Subject, budget: int) -> Plan:
    """One more bit at a time goes to the layer where it removes the most harm for its bytes."""
    network, (_, harms) = subject.network, _statistics(subject)
    counts = {name: layer.weight.numel() for name, layer in layers_in(network).items()}
    steps = [((own[b - 1] - own[b]) / counts[name], name) for name, own in harms.items() for b in BITS[1:]]
    plan = dict.fromkeys(harms, Codes(BITS[0], _GROUP, True))
    for _, name in sorted(steps, reverse=True):
        larger = plan | {name: Codes(plan[name].bits + 1, _GROUP, True)}
        plan = larger if size_of(network, larger) <= budget else plan
    return plan


def gptq(weight: Tensor, gram: Tensor, codes: Codes, damping: float) -> Tensor:
    """Frantar et al. (2023), with columns in order of their diagonals.

    With H = U Uᵀ and U upper triangular, column j aims at w_j + Σ_{i<j} (w_i − q_i) U_ij / U_jj.
    """
    backwards = gram.diagonal().argsort()
    damped = gram[backwards][:, backwards]
    damped.diagonal().add_(damping * gram.diagonal().mean())
    upper, order = torch.linalg.cholesky(damped).flip(0, 1), backwards.flip(0)
    upper = upper / upper.diagonal()
    original, step, zero = (x.flatten(1).T[order] for x in (weight, *codes.ranges(weight)))
    errors = torch.zeros_like(original)
    for start in range(0, len(order), _BLOCK):
        block = slice(start, start + _BLOCK)
        aims, within = original[block] + upper[:start, block].T @ errors[:start], upper[block, block].T.contiguous()
        for j, aim in enumerate(aims, start):
            aim = aim.addmv_(errors[start:j].T, within[j - start, : j - start]) if j > start else aim
            errors[j] = original[j] - codes.rounded(aim, step[j], zero[j])
    return (original - errors)[order.argsort()].T.reshape(weight.shape)


def plain_gptq(subject: Subject, budget: int, judge: Judge) -> Candidate:
    """GPTQ on every layer, convolutions too, with 2 to 8 bits for each by its harm to one answer of the network."""
    network, (grams, _), plan = subject.network, _statistics(subject), mixed_plan(subject, budget)

    def damped(damping: float) -> Candidate:
        def build() -> nn.Module:
            return with_weights(network, plan, lambda name, x: gptq(x, grams[name], plan[name], damping))

        return Candidate.of(f"2 to 8 bits in {budget} bytes, damping {damping}", size_of(network, plan), build)

    return max(map(damped, (0.01, 0.1)), key=judge)
