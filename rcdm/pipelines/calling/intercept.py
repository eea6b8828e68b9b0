"""Taking over a method of single objects, and giving it back."""

import copy
import functools
import inspect
import threading
import weakref
from collections.abc import Callable
from typing import Any

Handler = Callable[..., Any]

_MARK, _ORIGINAL = "rcdm_intercept", "rcdm_original"


class Intercept:
    """Sends calls of `method` to `handle(target, original method, *args, **kwargs)`.

    A target's class is swapped for a subclass of the same name, as torch's parametrizations do. That is the one place
    outside all of hooks, offloading, caches and `module.compile()`, each of which rewrites something on the object.
    Where `passing.active` is set, which is by thread, calls go straight through, and torch.compile can trace that.
    """

    def __init__(self, method: str, handle: Handler, passing: threading.local | None = None) -> None:
        self.handle: Handler | None = handle
        self._method, self._passing = method, passing
        self._classes: dict[type, type] = {}
        self._targets: weakref.WeakSet[Any] = weakref.WeakSet()
        self._lock = threading.Lock()

    @staticmethod
    def holds(target: Any) -> bool:
        """Whether any intercept that is still open has this very object."""
        intercept = getattr(type(target), _MARK, None)
        return intercept is not None and target in intercept._targets

    def add(self, target: Any) -> None:
        with self._lock:
            base = type(target)
            if base not in self._classes.values():
                if base not in self._classes:
                    self._classes[base] = self._subclass(base)
                object.__setattr__(target, "__class__", self._classes[base])
            self._targets.add(target)

    def twin(self, target: Any) -> Any:
        """A shallow copy whose calls are intercepted, for an object that others may be using meanwhile."""
        twin = copy.copy(target)
        vars(twin)[_ORIGINAL] = target
        self.add(twin)
        return twin

    def _subclass(self, base: type) -> type:
        original, passing = getattr(base, self._method), self._passing

        def diverted(target: Any, *args: Any, **kwargs: Any) -> Any:
            # Copies of a target keep its class, and so do compiled forms of it, also after the intercept has closed.
            handle = self.handle
            if handle is None or (passing is not None and passing.active):
                return original(target, *args, **kwargs)
            return handle(target, original, *args, **kwargs)

        functools.update_wrapper(diverted, original, updated=())
        names = {"__module__": base.__module__, "__qualname__": base.__qualname__, "__doc__": base.__doc__}
        return type(base)(base.__name__, (base,), names | {self._method: diverted, _MARK: self})

    def close(self) -> None:
        with self._lock:
            self.handle, bases = None, {subclass: base for base, subclass in self._classes.items()}
            for target in list(self._targets):
                object.__setattr__(target, "__class__", bases.get(type(target), type(target)))
            self._targets.clear()


def original_of(target: Any) -> Any:
    """The object that this is a `twin` of, or else itself."""
    return getattr(target, "__dict__", {}).get(_ORIGINAL, target)


def on_step(scheduler: Any, handle: Callable[[Callable[..., Any], inspect.BoundArguments], Any]) -> None:
    """Have `handle(step, arguments)` take the steps of a scheduler that is our own."""

    def handled(target: Any, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        step = functools.partial(method, target)
        return handle(step, inspect.signature(step).bind(*args, **kwargs))

    Intercept("step", handled).add(scheduler)
