"""Trees: tensors and plain values, nested in dicts, lists and tuples."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from rcdm.base.exceptions import BadInput

Tree = Any


def map_tensors(change: Callable[..., Any], tree: Tree, *others: Tree) -> Tree:
    """`tree` with each tensor changed. `change` is also given the tensors at the same place in `others`."""
    if isinstance(tree, Tensor):
        return change(tree, *others)
    if isinstance(tree, dict):
        return {key: map_tensors(change, item, *(other[key] for other in others)) for key, item in tree.items()}
    if type(tree) in (list, tuple):
        return type(tree)(map_tensors(change, *items) for items in zip(tree, *others, strict=True))
    return tree


def leaves(tree: Tree) -> list[Tensor]:
    found: list[Tensor] = []
    map_tensors(found.append, tree)
    return found


def pack_tree(tree: Tree) -> tuple[Any, dict[str, Tensor]]:
    """A tree as JSON, and the tensors that the JSON names. A tensor that stands in several places is stored once."""
    tensors: dict[str, Tensor] = {}
    return _packed(tree, {}, tensors), tensors


def _packed(node: Tree, names: dict[int, str], tensors: dict[str, Tensor]) -> Any:
    """Not a closure: one that calls itself would hold the tensors until the garbage collector next ran."""
    if isinstance(node, Tensor):
        name = names.setdefault(id(node), str(len(names)))
        tensors[name] = node
        return {"tensor": name}
    if isinstance(node, dict):
        return {"dict": [[key, _packed(item, names, tensors)] for key, item in node.items()]}
    if isinstance(node, list | tuple):
        items = [_packed(item, names, tensors) for item in node]
        return items if isinstance(node, list) else {"tuple": items}
    if node is None or isinstance(node, str | int | float):
        return node
    raise BadInput(f"a {type(node).__name__} cannot be stored: only tensors, numbers and text can")


def unpack_tree(packed: Any, tensors: dict[str, Tensor]) -> Tree:
    """The inverse of `pack_tree`."""
    match packed:
        case {"tensor": name}:
            return tensors[name]
        case {"dict": items}:
            return {key: unpack_tree(item, tensors) for key, item in items}
        case {"tuple": items}:
            return tuple(unpack_tree(item, tensors) for item in items)
        case list():
            return [unpack_tree(item, tensors) for item in packed]
    return packed
