"""Reading a component's configuration, precision, attention processors and adapters."""

import json
import re
from collections import defaultdict
from collections.abc import Mapping
from enum import Enum
from typing import Any

import torch
from torch import nn

from rcdm.base.storage import digest
from rcdm.core.components import Profile
from rcdm.core.model import precision_of
from rcdm.core.sketch import Sketch
from rcdm.core.weights import network_in

# Where a component came from and how its weights are stored. Paths among them must not reach a signature.
_NO_SETTING = re.compile("_.*|.*(name_or_path|_version|dtype)|quantization_config|architectures")
_SWITCHES = ("training", "use_tiling", "model_max_length", "padding_side", "truncation_side", "pad_token_id")


def profile_of(component: Any) -> Profile:
    module = component if isinstance(component, nn.Module) else None
    layers = {} if module is None else dict(network_in(module).named_modules())
    return Profile(
        kind="" if component is None else type(component if module is None else network_in(module)).__name__,
        settings=_settings(component) if isinstance(component, Mapping) else _settings_of(component),
        precision="" if module is None else precision_of(module),
        processors={name: _processor(x.processor) for name, x in layers.items() if hasattr(x, "set_processor")},
        adapters=_adapters([layer for layer in layers.values() if hasattr(layer, "get_base_layer")]),
        sketch=Sketch.of(module),
    )


def _settings_of(component: Any) -> dict[str, str]:
    if isinstance(component, nn.Module) and not hasattr(component, "config"):
        # A wrapper or a list of networks has no configuration of its own.
        parts = {name: found for name, part in component.named_children() if (found := _settings_of(part))}
        prefixes = {name: f"{name}." * (len(parts) > 1) for name in parts}
        return {prefixes[name] + key: value for name, found in parts.items() for key, value in found.items()}
    config: Any = getattr(component, "config", {})
    # Diffusers reads its configurations by attribute, and an assignment changes only that.
    values = {key: getattr(config, key, x) for key, x in config.items()} if isinstance(config, Mapping) else {}
    if hasattr(config, "to_dict"):
        values = config.to_dict() | {"attn_implementation": config._attn_implementation}
    if hasattr(component, "get_vocab"):
        values["vocabulary"] = digest(component.get_vocab())
    return _settings(values | {name: getattr(component, name) for name in _SWITCHES if hasattr(component, name)})


def _settings(values: Mapping[str, Any]) -> dict[str, str]:
    return {key: json.dumps(_plain(x)) for key, x in values.items() if not _NO_SETTING.fullmatch(key)}


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key): _plain(x) for key, x in value.items() if not _NO_SETTING.fullmatch(str(key))}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if isinstance(value, int | float | str | None):
        return value
    return _plain(value.tolist()) if hasattr(value, "tolist") else type(value).__name__


def _processor(processor: Any) -> str:
    """Its class, and its options, among which is the attention backend."""
    options = {name: x for name, x in getattr(processor, "__dict__", {}).items() if name != "training"}
    simple = int | float | str | Enum | torch.dtype
    said = [f"{name.lstrip('_')}={getattr(x, 'value', x)}" for name, x in options.items() if isinstance(x, simple)]
    return type(processor).__name__ + (f"({', '.join(said)})" if said else "")


def _adapters(layers: list[Any]) -> dict[str, str]:
    """How each of peft's adapters is applied. A scale of 1 is the adapter's own."""
    states = defaultdict[str, list[str]](list)
    for layer in layers:
        for name in getattr(layer, layer.adapter_layer_names[0]).keys() | getattr(layer, "r", {}).keys():
            fused, active = name in layer.merged_adapters, name in layer.active_adapters and not layer.disable_adapters
            state = "fused" if fused else "active" if active else "switched off"
            if name in getattr(layer, "lora_alpha", {}) and (fused or active):
                rank = layer.r[name] ** (0.5 if getattr(layer, "use_rslora", {}).get(name) else 1)
                state += f" at scale {layer.scaling[name] * rank / layer.lora_alpha[name]:.4g}"
            states[name].append(state)
    return {name: f"{' or '.join(dict.fromkeys(x))} in {len(x)} layers" for name, x in sorted(states.items())}
