"""A pipeline's requests as data: made from a user's typical calls, and turned back into arguments."""

import inspect
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from attrs import frozen
from PIL import Image
from torch import Tensor

from rcdm.base.exceptions import BadInput, suggest
from rcdm.base.tensor_files import tensor_digest
from rcdm.base.trees import Tree, leaves, map_tensors
from rcdm.core.program import Request
from rcdm.pipelines.loading.prompts import read_prompts
from rcdm.sampling.program import spread_order

Arguments = dict[str, Any]

KIND = "pipeline"
DEFAULT_STEPS = 20
_DEFAULT_CLASSES = 16
_SUPPLIED = ("generator", "return_dict", "output_type", "output")
_COUNTS = ("num_images_per_prompt", "num_videos_per_prompt", "batch_size")
_TEXTS = re.compile(r"(negative_)?prompt(_\d)?|class_labels")
_HELD_OUT_SHARE = 4  # one prompt in this many takes no part in fitting
# Negative seeds are never a user's by accident.
_FIT_SEEDS, _HELD_OUT_SEEDS = -3_000_000, -4_000_000


def with_steps(request: Request, steps: int) -> Request:
    """The same request in that many steps, at the times that the pipeline chooses."""
    arguments = {name: x for name, x in request["arguments"].items() if name not in ("sigmas", "timesteps")}
    return request | {"arguments": arguments | {"num_inference_steps": steps}}


def is_modular(pipeline: Any) -> bool:
    """A modular pipeline takes its blocks' inputs, and returns their state."""
    return hasattr(pipeline, "default_call_parameters")


def parameters_of(pipeline: Any) -> Mapping[str, inspect.Parameter]:
    if is_modular(pipeline):
        inputs = (pair for pair in pipeline.default_call_parameters.items() if pair[0])
        return {name: inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=x) for name, x in inputs}
    return inspect.signature(pipeline.__call__).parameters


def named(pipeline: Any, args: tuple[Any, ...], kwargs: Arguments) -> Arguments:
    """The arguments of a call, all by name."""
    return dict(zip(parameters_of(pipeline), args, strict=False)) | kwargs


def takes_conditions(pipeline: Any) -> bool:
    return any(re.search("prompt|image$|labels|embeds", name) for name in parameters_of(pipeline))


@frozen(eq=False)
class _Group:
    """Calls that differ only in their prompts. `rows` has the prompts of each sample, and any of them can share a run.

    A call with inputs of other kinds, such as images, is run just as it was given. It then has no `rows`, and makes
    `samples` samples.
    """

    common: Arguments
    rows: list[Arguments]
    samples: int = 1


@frozen(eq=False)
class Typical:
    """What a pipeline is typically asked for. With `latent`, that is latents in place of pictures."""

    groups: tuple[_Group, ...]
    latent: bool
    pipeline: str

    @classmethod
    def of(cls, pipeline: Any, calls: Sequence[Arguments] | None) -> "Typical":
        calls = [default_steps(pipeline)] if calls is None else calls
        if isinstance(calls, Mapping | str) or not calls or not all(isinstance(call, Mapping) for call in calls):
            raise BadInput("`calls` is a list of keyword arguments for the pipeline, such as [{'prompt': 'a cat'}]")
        groups: dict[Any, _Group] = {}
        for call in calls:
            group = _group(pipeline, _storable(_with_prompts(pipeline, _checked(pipeline, call))))
            shapes = [_key(map_tensors(lambda x: tuple(x.shape), row)) for row in map(_without_text, group.rows[:1])]
            groups.setdefault((_key(group.common), *shapes), _Group(group.common, [], group.samples)).rows.extend(
                group.rows
            )
        distinct = (
            _Group(g.common, list({_key(row): row for row in g.rows}.values()), g.samples) for g in groups.values()
        )
        return cls(tuple(distinct), any(call.get("output_type") == "latent" for call in calls), type(pipeline).__name__)

    @property
    def batched(self) -> bool:
        return all(group.rows for group in self.groups)

    def requests(self, samples: int, held_out: bool, batch: int, scheduler: dict[str, Any]) -> list[Request]:
        """Requests for at least `samples` samples, spread over the calls, in runs of at most `batch`.

        Each sample has noise of its own, however few the prompts. More samples add to the runs of fewer.
        """
        groups = _spread(self._share(held_out))[:samples]
        wanted, calls = math.ceil(samples / len(groups)), []
        for turn in range(wanted):
            for group in groups:
                if not group.rows and turn % group.samples == 0:
                    calls.append(group.common)
                elif group.rows and turn % batch == 0:
                    rows = [group.rows[place % len(group.rows)] for place in range(turn, min(turn + batch, wanted))]
                    calls.append(group.common | _stacked(rows))
        first = _HELD_OUT_SEEDS if held_out else _FIT_SEEDS
        return [self.request(call, first - index, scheduler) for index, call in enumerate(calls)]

    def request(self, call: Arguments, seed: int, scheduler: dict[str, Any]) -> Request:
        arguments = call | {"output_type": "latent" if self.latent else "pt"}
        return {"kind": KIND, "seed": seed, "pipeline": self.pipeline, "arguments": arguments, "scheduler": scheduler}

    def _share(self, held_out: bool) -> list[_Group]:
        """The calls and the prompts to fit on, or those that are held out. Where there are few, both get them all."""
        kinds: dict[Any, list[_Group]] = {}
        for group in self.groups:
            # Calls are held out only from among others of their kind, so that every kind is probed.
            kinds.setdefault(id(group) if group.rows else frozenset(group.common), []).append(group)
        kept = (group for kind in kinds.values() for group in _part(kind, held_out))
        return [_Group(group.common, _spread(_part(group.rows, held_out)), group.samples) for group in kept]


def _part(items: list[Any], held_out: bool) -> list[Any]:
    if len(items) < _HELD_OUT_SHARE:
        return items
    return [item for place, item in enumerate(items, 1) if (place % _HELD_OUT_SHARE == 0) == held_out]


def _spread(items: list[Any]) -> list[Any]:
    """The items in an order of which every beginning is an even spread of them."""
    return [items[place] for place in spread_order(len(items))]


def default_steps(pipeline: Any) -> Arguments:
    steps = parameters_of(pipeline).get("num_inference_steps")
    if steps is None or (isinstance(steps.default, int) and steps.default <= DEFAULT_STEPS):
        return {}
    return {"num_inference_steps": DEFAULT_STEPS}


def _checked(pipeline: Any, call: Arguments) -> Arguments:
    """The call, without what rcdm supplies and what cannot be played again."""
    parameters = parameters_of(pipeline)
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        for name in call.keys() - {*parameters, *_SUPPLIED}:
            raise BadInput(f"{type(pipeline).__name__} takes no argument {name!r}; {suggest(name, parameters)}")
    kept = {name: value for name, value in call.items() if name not in _SUPPLIED and "callback" not in name}
    # None is worth passing only where it is not the default, as for a negative prompt beside its embeddings.
    defaults = {name: parameter.default for name, parameter in parameters.items()}
    return {name: value for name, value in kept.items() if value is not None or defaults.get(name) is not None}


def _with_prompts(pipeline: Any, call: Arguments) -> Arguments:
    parameters = parameters_of(pipeline)
    if "prompt" in parameters and not any(name.startswith("prompt") for name in call):
        encoders = [part for name, part in vars(pipeline).items() if name.startswith("text_encoder")]
        if encoders and all(encoder is None for encoder in encoders):
            raise BadInput(f"this {type(pipeline).__name__} has no text encoder, so `calls` must give `prompt_embeds`")
        return call | {"prompt": read_prompts()}
    if "class_labels" in parameters and "class_labels" not in call:
        return call | {"class_labels": spread_order(class_count(pipeline))[:_DEFAULT_CLASSES] or None}
    return call


def class_count(pipeline: Any) -> int:
    if "class_labels" not in parameters_of(pipeline):
        return 0
    configs = [part.config for part in pipeline.components.values() if hasattr(part, "config")]
    counts = (getattr(config, key, None) for config in configs for key in ("num_embeds_ada_norm", "num_class_embeds"))
    return next(filter(None, counts), 0)


def _group(pipeline: Any, call: Arguments) -> _Group:
    given = {name: x for name, x in call.items() if x is not None}
    prompts = {name: x for name, x in given.items() if _TEXTS.fullmatch(name) or ("prompt" in name and leaves(x))}
    count = max((len(x) for x in prompts.values() if not isinstance(x, str | int)), default=1)
    if not count:
        raise BadInput("a call has an empty list of prompts")
    prompts = {name: [x] * count if isinstance(x, str | int) else x for name, x in prompts.items()}
    common = {name: x for name, x in call.items() if name not in prompts and name not in _COUNTS}
    countable = prompts or "batch_size" in parameters_of(pipeline)
    if not countable or leaves(common) or any(len(x) != count for x in prompts.values()):
        return _Group(call, [], count * math.prod(given.get(name, 1) for name in _COUNTS))
    return _Group(common, [{name: x[row : row + 1] for name, x in prompts.items()} for row in range(count)])


def _without_text(row: Arguments) -> Arguments:
    """Rows can share a run if they have the same arguments, and tensors of the same shapes."""
    return {name: x if isinstance(x, Tensor) else None for name, x in row.items()}


def _stacked(rows: list[Arguments]) -> Arguments:
    if not rows[0]:
        return {"batch_size": len(rows)}
    columns = {name: [row[name] for row in rows] for name in rows[0]}
    return {
        name: torch.cat(parts) if isinstance(parts[0], Tensor) else [item for part in parts for item in part]
        for name, parts in columns.items()
    }


def _key(value: Tree) -> Any:
    """Something hashable that equal trees share."""
    if isinstance(value, Tensor):
        return tensor_digest({"": value})
    if isinstance(value, dict):
        return frozenset((name, _key(item)) for name, item in value.items())
    return tuple(map(_key, value)) if isinstance(value, list | tuple) else repr(value)


def _storable(value: Any) -> Tree:
    if isinstance(value, Image.Image):
        picture = value.convert("RGBA" if value.has_transparency_data else "RGB") if value.mode == "P" else value
        content = torch.frombuffer(bytearray(picture.tobytes()), dtype=torch.uint8)
        return {"#image": (picture.mode, picture.size, content)}
    if isinstance(value, np.ndarray):
        return {"#array": torch.from_numpy(value.copy())}
    if isinstance(value, Tensor):
        return value.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
    if isinstance(value, dict):
        return {name: _storable(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_storable, value))
    return value.item() if isinstance(value, np.generic) else value


def _restored(value: Tree, device: torch.device, dtype: torch.dtype | None) -> Any:
    """New objects every time, since pipelines change some of their arguments in place."""
    match value:
        case {"#image": (mode, size, content)}:
            return Image.frombytes(mode, tuple(size), content.numpy().tobytes())
        case {"#array": content}:
            return content.numpy().copy()
        case Tensor():
            return value.to(device, dtype if dtype and value.is_floating_point() else value.dtype, copy=True)
        case dict():
            return {name: _restored(item, device, dtype) for name, item in value.items()}
        case list() | tuple():
            return type(value)(_restored(item, device, dtype) for item in value)
    return value


def arguments_of(request: Request, pipeline: Any, device: torch.device, dtype: torch.dtype) -> Arguments:
    """The keyword arguments of a request, for a pipeline whose network is on this device and in this precision."""
    if request["kind"] != KIND:
        raise BadInput("this request was recorded on a Model, and a pipeline cannot play it")
    arguments = {
        name: _restored(value, device, dtype if "embeds" in name else None)
        for name, value in _checked(pipeline, request["arguments"]).items()
    }
    generator = torch.Generator().manual_seed(request["seed"])
    if "latents" in arguments:
        arguments["latents"] = torch.randn(arguments["latents"].shape, generator=generator).to(device, dtype)
    return arguments | {"generator": generator, "output_type": request["arguments"]["output_type"]}
