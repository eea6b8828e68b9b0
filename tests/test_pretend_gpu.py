"""The pretend device fails where a real one would, and only there."""

import copy

import pytest
import torch
from pretend_gpu import CPU, GPU, PLACEMENTS, on_device, place, pretend_gpu
from tiny_pipelines import build, made
from torch.utils.checkpoint import checkpoint

from rcdm.core.signature import rms

pytestmark = pytest.mark.filterwarnings("ignore:::diffusers")


@pytest.mark.parametrize(
    "mistake",
    [
        lambda there, here: there + here,
        lambda there, here: here.add_(there[0]),
        lambda there, here: torch.stack([there[0], here[0]]),
        lambda there, here: here[there.long()],
        lambda there, here: there.exp()[1:] * there.cpu()[1:],
        lambda there, here: torch.nn.Linear(2, 2)(there),
        lambda there, here: torch.randn(2, device=GPU, generator=torch.Generator()),
        lambda there, here: there.numpy(),
    ],
)
def test_mixing_devices_raises(mistake):
    with pretend_gpu(), pytest.raises((RuntimeError, TypeError), match="cuda:0"):
        mistake(torch.ones(2, device="cuda"), torch.ones(2))


def test_results_and_gradients_lie_where_they_would():
    with pretend_gpu():
        here, layer = torch.ones(3, 2, requires_grad=True), copy.deepcopy(torch.nn.Linear(2, 2).to("cuda"))
        there = checkpoint(lambda x: layer(x) + torch.ones(2, device=x.device), here.to(GPU), use_reentrant=False)
        (there[torch.tensor([0, 2])] * torch.tensor(2.0)).quantile(0.5).backward()
        assert {x.device for x in (there, layer.weight.grad, there.new_tensor([1]), here.to(there))} == {GPU}
        assert {x.device for x in (here, here.grad, there.cpu(), torch.zeros_like(there, device=CPU))} == {CPU}


def test_waits_are_counted_by_who_waits():
    with pretend_gpu() as gpu:
        x = torch.ones(2, device=GPU) + torch.ones(2).to(GPU, non_blocking=True)
        assert not gpu.other_waits
        float(x[0]), x.tolist(), x.cpu(), x[x > 0], torch.equal(x, x), torch.tensor([1], device=GPU)
        assert (gpu.other_waits.total(), gpu.waits.total()) == (6, 0)
        rms(x)
        assert gpu.waits.total() == 1 and "rcdm" in next(iter(gpu.waits))


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_a_pipeline_draws_the_same_in_every_placement(placement):
    pipeline, arguments = build("flux")
    expected = made(pipeline, arguments, num_inference_steps=1)
    with pretend_gpu():
        latents = made(place(pipeline, placement), on_device(arguments), num_inference_steps=1)
        assert latents.device == GPU
        torch.testing.assert_close(latents.cpu(), expected)
