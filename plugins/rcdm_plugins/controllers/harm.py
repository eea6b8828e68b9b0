"""How much an error in the prediction harms the finished sample."""

from torch import Tensor

from rcdm import ContinuousProcess, Query

DRAWS = 4
"""About how many steps an error keeps its direction for. Noise that is new at each call averages out over them."""

_UNCLIPPED = 0.05  # guidance acts before the clip, so what the clip hides is not quite free


def clip_range(query: Query, like: Tensor) -> tuple[Tensor, Tensor]:
    """The predictions between which x̂0 is not clipped."""
    process = query.process
    if not (isinstance(process, ContinuousProcess) and process.clip and process.space.bounds):
        return like.new_full(like.shape, -1e30), like.new_full(like.shape, 1e30)
    a, b = (process.from_x0(like.new_full(like.shape, bound), query.x, query.t) for bound in process.space.bounds)
    return a.minimum(b), a.maximum(b)


def harm(draws: Tensor, healthy: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """The squared error of the mean of independent `draws`, each clipped as the sampler will clip it.

    The squared error of each draw would trade noise for a blur, which adds up from step to step as noise does not.
    """
    clipped = draws.clamp(low, high).mean(0) - healthy.clamp(low, high)
    return clipped.square().mean().lerp((draws.mean(0) - healthy).square().mean(), _UNCLIPPED)
