"""The time of a request's calls, without waiting for the device at each."""

from typing import Any

from torch import Tensor

from rcdm.pipelines.schedulers.timing import timing_of


class Clock:
    """Reads a scheduler's timesteps once, and from then on needs only the place of a call among them."""

    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._read: Tensor | None = None
        self._times: list[float] = []

    def place(self, timestep: Tensor) -> int | None:
        """The step that a call with this timestep belongs to, if that can be told from the host."""
        timesteps = getattr(self._scheduler, "timesteps", None)
        if not isinstance(timesteps, Tensor) or timesteps.ndim != 1:
            return None
        # Many pipelines pass on the very element of the scheduler's tensor. The others scale it or round it.
        if timestep.untyped_storage() is timesteps.untyped_storage():
            place: object = (timestep.storage_offset() - timesteps.storage_offset()) // timesteps.stride(0)
        elif (place := getattr(self._scheduler, "step_index", None)) is None:
            place = getattr(self._scheduler, "begin_index", None)
        return place if isinstance(place, int) and 0 <= place < len(timesteps) else None

    def time(self, place: int) -> float:
        if self._read is not self._scheduler.timesteps:
            self._read = self._scheduler.timesteps
            self._times = list(map(timing_of(self._scheduler).time, self._read.tolist()))
        return self._times[place]
