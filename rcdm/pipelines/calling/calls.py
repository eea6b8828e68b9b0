"""A network's call as a query, and a query as a call.

All the arguments but x and t go into a `Condition`. Its tree holds each tensor that has a row for each sample, under
the argument's path. Its `shared` holds the *form* of the call: the other arguments, where x, t and the rows go,
and which network was called. Where the branches come in separate calls there is a form for each, and every row names
its own.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from attrs import evolve
from torch import Tensor, nn

from rcdm.base.devices import autocast
from rcdm.base.exceptions import BadInput
from rcdm.base.trees import Tree, leaves, map_tensors
from rcdm.core.condition import Condition
from rcdm.pipelines.calling.layout import Layout
from rcdm.pipelines.calling.networks import ready

Forward = Callable[..., Any]
Pick = Callable[[str | None], Forward]
"""Gives the network of a name."""

# Paths of our own. `_ROW` indexes what a form keeps for itself: lists with an item for each sample, and ragged tensors.
_FORM, _ROW, _EXTRA = "#form", "#row", "#extra"
_INPUT_NAMES = ("0", "sample", "hidden_states", "x")
_TIME_NAMES = ("timestep", "timesteps", "t", "1")
_MOST_COPIES = 3
WHOLE = 1e-3  # a timestep this near a whole number is that number, moved by rounding


class NetworkCall:
    """One call, as a pipeline made it to the `network` of that name. Positional arguments are named by their place."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any], network: str | None = None) -> None:
        self.args, self.kwargs, self.network = args, kwargs, network
        self.arguments = {str(place): value for place, value in enumerate(args)} | kwargs
        self.input_name, self.time_name = self._find(_INPUT_NAMES, "latents"), self._find(_TIME_NAMES, "timestep")
        given = self.arguments[self.input_name]
        self.listed = not isinstance(given, Tensor)
        if self.listed and not all(isinstance(row, Tensor) and row.shape == given[0].shape for row in given):
            raise BadInput("the network is given latents of several shapes in one call, which rcdm cannot follow")
        self.inputs: Tensor = torch.stack(list(given)) if self.listed else given
        self.timestep = torch.as_tensor(self.arguments[self.time_name])

    def _find(self, names: tuple[str, ...], what: str) -> str:
        for name in names:
            if self.arguments.get(name) is not None:
                return name
        raise BadInput(f"rcdm finds no {what} among the network's arguments: {', '.join(self.arguments)}")

    def again(self, network: nn.Module) -> Any:
        """Make the call, and leave its own lists as they are."""
        with autocast(self.inputs.device, "fp32"):
            return ready(network, self.network)(*_filled(self.args, {}), **_filled(self.kwargs, {}))

    def time(self, layout: Layout) -> float:
        return (float(noisiest(self.timestep, layout.slope)) - layout.offset) / layout.slope

    def latents(self, layout: Layout) -> Tensor:
        if layout.inputs and self.inputs.shape[layout.inputs[0]] == layout.inputs[2]:
            return self.inputs.narrow(layout.inputs[0], 0, layout.inputs[1])
        return self.inputs

    def conditions(self) -> Iterator[tuple[str, Any]]:
        """The path and the value of each argument that may have a row for each sample."""
        for name, value in self.arguments.items():
            if name not in (self.input_name, self.time_name):
                yield from _with_rows(value, name, len(self.inputs))

    def condition(self, layout: Layout, x: Tensor, t: float, turn: int, copies: Callable[[], int]) -> Condition:
        """Everything but `x` and `t`. `turn` counts the earlier calls of the same step, and `copies` those in `x`."""
        found = {path: value for path, value in self.conditions() if path not in layout.shared}
        tree = {path: value for path, value in found.items() if isinstance(value, Tensor)}
        own = {path: list(value) for path, value in found.items() if path not in tree}
        if x.shape != self.inputs.shape and layout.inputs:
            axis, kept, whole = layout.inputs
            tree[_EXTRA] = self.inputs.narrow(axis, kept, whole - kept)
        form = {
            "arguments": _filled(self.arguments, dict.fromkeys([*found, self.input_name, self.time_name])),
            "names": (self.input_name, self.time_name),
            "own": own,
            "rows": len(x),
            "like": self.inputs.new_empty(0),
            "listed": self.listed,
        } | self._moment(t)
        rows, conditional = torch.arange(len(x), device=x.device), bool(tree or own) or layout.guided
        tree |= {_ROW: rows, _FORM: torch.zeros_like(rows)}
        # Where the branches come in separate calls, equal rows are only samples with the same noise.
        apart = layout.guided and len(layout.branches[0]) == 1
        branches = layout.given(turn, 1 if apart else copies()) if conditional else (False,)
        count = len(x) // len(branches)
        given = torch.cat([torch.full((count,), branch, device=x.device) for branch in branches])
        null = None
        if any(branches) and not all(branches):
            places = branches.index(False) * count + rows % count
            null = {path: value[places.to(value.device)] for path, value in tree.items()}
        return Condition(tree, null, given, [form])

    def _moment(self, t: float) -> dict[str, Any]:
        each_row = self.timestep.ndim > 0 and self.timestep.shape[0] == self.inputs.shape[0]
        timestep = self.timestep[:1] if each_row else self.timestep
        return {"t": t, "timestep": timestep, "each row": each_row, "network": self.network}

    def condition_like(self, earlier: "NetworkCall", y: Condition, t: float) -> Condition | None:
        """`y`, the condition of an earlier call, if this one has the very same arguments. Most steps do."""
        own, theirs, moving = self.arguments, earlier.arguments, (self.input_name, self.time_name)
        if _EXTRA in y.tree or self.inputs.shape != earlier.inputs.shape or own.keys() != theirs.keys():
            return None
        if not all(value is theirs[name] or name in moving for name, value in own.items()):
            return None
        return Condition(y.tree, y.null, y.given, [y.shared[0] | self._moment(t)])


def noisiest(timestep: Tensor, slope: float) -> Tensor:
    """A video may have a timestep for each token, and then the frames that are given are at the clean end."""
    return timestep if timestep.numel() == 1 else timestep.max() if slope > 0 else timestep.min()


def copies_in(x: Tensor) -> int:
    """How many times over a batch holds the same samples, as it does for guidance."""
    for copies in range(_MOST_COPIES, 1, -1):
        if len(x) % copies == 0 and same(x, x.roll(len(x) // copies, 0)):
            return copies
    return 1


def same(a: Tensor, b: Tensor) -> bool:
    """Equal, also where a network has broken down and left NaN in both."""
    return a is b or torch.equal(a, b) or torch.equal(a.nan_to_num(), b.nan_to_num())


def _with_rows(value: Any, path: str, rows: int) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Tensor):
        if value.ndim and len(value) == rows:
            yield path, value
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from _with_rows(item, f"{path}/{key}", rows)
    elif type(value) in (list, tuple):
        inside = [pair for place, item in enumerate(value) for pair in _with_rows(item, f"{path}/{place}", rows)]
        batches = leaves(value) and all(x.ndim > 2 and len(x) == rows for x in leaves(value))
        yield from [(path, value)] if type(value) is list and len(value) == rows and not batches else inside


def _filled(value: Any, values: dict[str, Any], path: str = "") -> Any:
    """`value`, with `values` at their paths. Every list and dict is a new one, since some networks empty theirs."""
    if path in values:
        return values[path]
    inside = f"{path}/" if path else ""
    if isinstance(value, dict):
        return {key: _filled(item, values, f"{inside}{key}") for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_filled(item, values, f"{inside}{place}") for place, item in enumerate(value))
    return value


def united(conditional: Condition, unconditional: Condition) -> Condition:
    """The conditional rows of one call, with those of another call as their "no condition"."""
    pair = conditional.tree, unconditional.tree
    alike = [path for path, x in pair[0].items() if path in pair[1] and x.shape == pair[1][path].shape]
    forms = [
        y.shared[0] | {"own": y.shared[0]["own"] | {path: x for path, x in y.tree.items() if path not in alike}}
        for y in (conditional, unconditional)
    ]
    tree, null = ({path: branch[path] for path in alike} for branch in pair)
    return Condition(tree, null | {_FORM: null[_FORM] + 1}, conditional.given, forms)


def blank(example: Condition, rows: int) -> Condition:
    """Zeros for every condition, which is what the probes of a format 1 signature were given."""
    y = example[torch.zeros(rows, dtype=torch.long, device=example.given.device)]
    tree = {path: x if path in (_ROW, _FORM) else torch.zeros_like(x) for path, x in y.tree.items()}
    return evolve(y, tree=tree, null=None, given=torch.zeros_like(y.given))


def network_for(layout: Layout, t: float, y: Condition) -> str | None:
    """The name of the network that a query goes to. At another time than its call's, that may be another one."""
    form = y.shared[0]
    return (None if t == form["t"] else layout.network_at(t)) or form.get("network")


def evaluate(pick: Pick, layout: Layout, x: Tensor, t: float, y: Condition) -> Tensor:
    """The network's output for the latents `x`, in float32 and with the process's sign."""
    if len(y.shared) == 1 and layout.rigid:
        return _in_place(pick(network_for(layout, t, y)), layout, x, t, y)
    if len(y.shared) == 1:
        return read(invoke(pick(network_for(layout, t, y)), layout, x, t, y), layout, x)
    parts, outputs = [], []
    for index in range(len(y.shared)):
        if len(rows := (y.tree[_FORM] == index).nonzero()[:, 0]):
            parts.append(rows)
            outputs.append(evaluate(pick, layout, x[rows], t, evolve(y[rows], shared=[y.shared[index]])))
    return torch.cat(outputs)[torch.cat(parts).argsort()]


def _in_place(forward: Forward, layout: Layout, x: Tensor, t: float, y: Condition) -> Tensor:
    """Put each row where it stood in its call, and fill the rest. Rows that stood in one place take turns."""
    waiting, answers = dict(enumerate(y.tree[_ROW].tolist())), dict[int, Tensor]()
    while waiting:
        seats = {place: row for row, place in waiting.items()}
        rows = torch.tensor([seats.get(place, 0) for place in range(y.shared[0]["rows"])], device=x.device)
        seated = evolve(y[rows], tree=y[rows].tree | {_ROW: torch.arange(len(rows), device=x.device)})
        output = read(invoke(forward, layout, x[rows], t, seated), layout, x[rows])
        for place, row in seats.items():
            answers[row] = output[place]
            del waiting[row]
    return torch.stack([answers[row] for row in range(len(x))])


def invoke(forward: Forward, layout: Layout, x: Tensor, t: float, y: Condition) -> Any:
    """Call the network in the one form that `y` has."""
    (form,), values = y.shared, dict(y.tree)
    for path, kept in form["own"].items():
        rows = y.tree[_ROW].tolist()
        values[path] = kept[rows] if isinstance(kept, Tensor) else [kept[row] for row in rows]
    inputs = x.to(form["like"].dtype)
    if _EXTRA in values and layout.inputs:
        inputs = torch.cat([inputs, values[_EXTRA].to(inputs)], layout.inputs[0])
    timestep = form["timestep"] if t == form["t"] else _moved(form["timestep"], layout, t)
    input_name, time_name = form["names"]
    values[input_name] = list(inputs) if form["listed"] else inputs
    values[time_name] = timestep.expand(len(x), *timestep.shape[1:]) if form["each row"] else timestep
    arguments = _filled(form["arguments"], values)
    positional = [arguments.pop(name) for name in list(arguments) if name.isdigit()]
    return forward(*positional, **arguments)


def _moved(timestep: Tensor, layout: Layout, t: float) -> Tensor:
    value = layout.slope * t + layout.offset
    if layout.whole:
        value = min(max(0, round(value)), layout.slope + layout.offset)
    if not timestep.is_floating_point():
        value, timestep = (round(value), timestep) if abs(value - round(value)) < WHOLE else (value, timestep.float())
    return timestep.masked_fill(timestep == noisiest(timestep, layout.slope), value)


def counts_steps(network: nn.Module) -> bool:
    """Whether the network looks its timestep up in a table, and so takes only whole ones."""
    return isinstance(getattr(network, "time_proj", None), nn.Embedding)


def recast(y: Condition, network: nn.Module) -> Condition:
    """The conditions of a call, for a copy of the network in another precision."""
    old = y.shared[0]["like"].dtype
    if (dtype := getattr(network, "dtype", old)) == old:
        return y

    def cast(tree: Tree) -> Tree:
        return map_tensors(lambda x: x.to(dtype) if x.dtype == old else x, tree)

    forms = [form | {"like": cast(form["like"]), "own": cast(form["own"])} for form in y.shared]
    return Condition(cast(y.tree), None, y.given, forms)


def whole_output(result: Any) -> Tensor:
    """The tensor in whatever a network returns."""
    output = result if isinstance(result, Tensor) else result.sample if hasattr(result, "sample") else result[0]
    return output if isinstance(output, Tensor) else torch.stack(list(output))


def read(result: Any, layout: Layout, x: Tensor) -> Tensor:
    output = whole_output(result)
    if output.ndim != x.ndim or any(theirs < ours for theirs, ours in zip(output.shape, x.shape, strict=True)):
        raise BadInput(f"the network answers latents of shape {tuple(x.shape)} with {tuple(output.shape)}")
    output = leading(output, x.shape).to(x.device, torch.float32)
    return output if layout.sign > 0 else -output


def leading(x: Tensor, shape: torch.Size) -> Tensor:
    """The part of `x` that has this shape, from the start of every axis."""
    return x if x.shape == shape else x[tuple(map(slice, shape))]


def reply(call: NetworkCall, layout: Layout, output: Tensor, result: Any = None, kept: Tensor | None = None) -> Any:
    """What the network would return for this output.

    The rest, such as a variance, comes from its real `result`, and so does every number that is marked as `kept`.
    """
    output = output if layout.sign > 0 else -output
    if result is not None:
        whole = whole_output(result)
    else:
        shape = list(output.shape)
        if layout.outputs and shape[layout.outputs[0]] == layout.outputs[1]:
            shape[layout.outputs[0]] = layout.outputs[2]
        whole = call.inputs.new_zeros(shape)
    output = output.to(whole)
    if kept is not None:
        output = torch.where(kept.to(whole.device), leading(whole, output.shape), output)
    if whole.shape == output.shape:
        whole = output
    else:
        whole = whole.clone()
        leading(whole, output.shape).copy_(output)
    return packed(call, whole, result)


def silence(call: NetworkCall, layout: Layout) -> Any:
    """An answer of zeros, for a run that needs no network."""
    return reply(call, layout, torch.zeros_like(call.latents(layout)))


def packed(call: NetworkCall, whole: Tensor, result: Any = None) -> Any:
    """`whole`, in the wrapping of the network's `result`, or in that which the call asks for."""
    output = list(whole) if call.listed else whole
    if isinstance(result, Tensor):
        return output
    if isinstance(result, tuple):
        return (output, *result[1:])
    if not call.kwargs.get("return_dict", True):
        return (output,)
    from diffusers.models.modeling_outputs import Transformer2DModelOutput

    return (Transformer2DModelOutput if result is None else type(result))(sample=output)
