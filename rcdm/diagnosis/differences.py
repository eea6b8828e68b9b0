"""How each component differs from the healthy one, as far as that shows without running anything."""

from collections.abc import Iterator, Sequence
from typing import Any

from attrs import Factory, frozen
from torch import nn

from rcdm.core.components import Profile
from rcdm.core.program import Program
from rcdm.core.signature import Signature
from rcdm.diagnosis.probing import roundoff
from rcdm.diagnosis.settings import weights_differ
from rcdm.diagnosis.weights import WeightChanges, compare_weights

_NAMED = 3
_LONGEST_VALUE = 60


@frozen
class Difference:
    """`text` follows the component's name in a sentence. One that is `certain` is a fault even if no sample shows it.

    `kind` is weights, adapter, configuration, processor, precision or unreadable.
    """

    kind: str
    text: str
    certain: bool = False


@frozen(eq=False)
class Differences:
    """`found` has those of each component, by name. `weights` are the network's, if the healthy one was at hand."""

    network: str
    found: dict[str, list[Difference]] = Factory(dict)
    weights: WeightChanges = Factory(WeightChanges)

    def of(self, name: str, *kinds: str) -> list[Difference]:
        """Those of these kinds or, by default, all that could be a fault by themselves."""
        kinds = kinds or ("weights", "adapter", "configuration", "processor")
        return [difference for difference in self.found.get(name, ()) if difference.kind in kinds]


def differences_of(program: Program, signature: Signature, healthy: Program | None, repaired: bool) -> Differences:
    """The weights of a network that is `repaired` are known to differ, and are not compared."""
    assembly, original = program.assembly, healthy and healthy.assembly
    network = assembly.network if assembly else "network"
    ours: dict[str, Any] = assembly.components if assembly else {network: program.module}
    theirs: dict[str, Any] = original.components if original else {network: healthy.module} if healthy else {}
    found, weights = dict[str, list[Difference]](), WeightChanges()
    for name in ours | (signature.components if assembly else {}):
        own, other, profile = ours.get(name), theirs.get(name), signature.components.get(name)
        if healthy and own is other:
            continue
        listed, precisions = list[Difference](), [program.precision, signature.precision]
        if assembly and signature.components:
            mine = assembly.profile(name)
            listed += _of_profiles(mine, profile or assembly.profile(""))
            own_precisions: list[Any] = [x.precision for x in (mine, profile) if x and x.precision]
            precisions = precisions if name == network else own_precisions
        if not isinstance(own, nn.Module) or (repaired and name == network):
            pass
        elif isinstance(other, nn.Module):
            changes = compare_weights(own, other, roundoff(*precisions))
            listed = _with_weights(listed, changes)
            weights = changes if name == network else weights
        elif name == network and weights_differ(signature, program):
            listed.insert(0, Difference("weights", "has other weights than the signature keeps"))
        elif name != network and profile and (layer := profile.sketch.first_change(own, roundoff(*precisions))):
            listed.insert(0, Difference("weights", f"has other weights than the signature keeps, such as {layer}"))
        if listed:
            found[name] = listed
    return Differences(network, found, weights)


def _of_profiles(own: Profile, healthy: Profile) -> Iterator[Difference]:
    if not (own.kind and healthy.kind):
        if own.kind or healthy.kind:
            yield Difference("configuration", "is not in the healthy pipeline" if own.kind else "is missing")
        return
    for name in own.adapters | healthy.adapters:
        ours, theirs = own.adapters.get(name), healthy.adapters.get(name)
        if ours is None:
            yield Difference("adapter", f"lacks the adapter {name!r}, which in the healthy one is {theirs}")
        elif ours != theirs:
            where = f"where in the healthy one it is {theirs}" if theirs else "which the healthy one lacks"
            yield Difference("adapter", f"has the adapter {name!r} {ours}, {where}")
    # A setting that only one side has comes from another version of a library.
    for key in (key for key, value in own.settings.items() if healthy.settings.get(key, value) != value):
        ours, theirs = (x[:_LONGEST_VALUE] for x in (own.settings[key], healthy.settings[key]))
        yield Difference("configuration", f"has {key} = {ours}, not {theirs}")
    if layers := [name for name, kind in own.processors.items() if healthy.processors.get(name, kind) != kind]:
        ours, theirs = own.processors[layers[0]], healthy.processors[layers[0]]
        yield Difference("processor", f"has the attention processor {ours}, not {theirs}, in {_counted(layers)}")
    if own.precision and healthy.precision and own.precision != healthy.precision:
        yield Difference("precision", f"runs in {own.precision}, not {healthy.precision}")


def _with_weights(listed: list[Difference], changes: WeightChanges) -> list[Difference]:
    def named(layers: Sequence[str]) -> str:
        names = [layer or "its own" for layer in layers[:_NAMED]]
        return f"{_counted(layers)} ({', '.join(names)}{', …' * (len(layers) > _NAMED)})"

    first, last = [], []
    if changes.changed:
        first.append(Difference("weights", f"has other weights in {named(changes.changed)}", changes.beyond_a_cast))
    if changes.adapted:
        said = [x.text for x in listed if x.kind == "adapter"]
        said = said or [f"has adapters with other weights in {_counted(changes.adapted)}"]
        first += [Difference("adapter", text, certain=True) for text in said]
        listed = [x for x in listed if x.kind != "adapter"]
    if changes.unmatched:
        last.append(Difference("configuration", f"differs by lacking or adding {named(changes.unmatched)}"))
    if changes.unreadable:
        last.append(Difference("unreadable", f"has {named(changes.unreadable)} whose weights could not be compared"))
    return first + listed + last


def _counted(layers: Sequence[str]) -> str:
    return f"{len(layers)} layer{'s' * (len(layers) != 1)}"
