"""The two sides of the training benchmark, each as something that takes a step and shows its averaged model.

Both use the linear schedule, hide a tenth of the labels, clip gradients, and use the same precision and
compilation. Both warm up and then hold their rate, so that a run can be stopped at any moment.
"""

import copy
from typing import Literal

import torch
import torch.nn.functional as F
from attrs import frozen
from diffusers import DDPMScheduler, UNet2DModel
from diffusers.training_utils import EMAModel
from torch import Tensor

import rcdm
from rcdm.base.cluster import cluster
from rcdm.base.devices import CALLS_TO_COMPILE, autocast, fastest_precision, worth_compiling
from rcdm.registry import get_predictor, get_process
from rcdm.training.step import Trainer

WARMUP = 30
MOST_STEPS = 10_000_000


@frozen
class Settings:
    """What is tuned. `patch` is the number of pixels a side that the network treats as one.

    `norm` is for rcdm's U-Net, since the peer's always normalises. `target` is what the network outputs.
    """

    widths: tuple[int, ...]
    lr: float
    batch: int = 32
    patch: int = 2
    blocks: int = 1
    attention: tuple[int, ...] = ()
    norm: bool = False
    target: Literal["v", "x0"] = "v"

    def __str__(self) -> str:
        shape = f"widths {list(self.widths)}, patch {self.patch}{', norm' if self.norm else ''}"
        return f"{shape}, target {self.target}, rate {self.lr:g}, batch {self.batch}"


def compiles() -> bool:
    return worth_compiling(cluster().device, CALLS_TO_COMPILE)


class Ours:
    """rcdm's U-Net and its own training step."""

    def __init__(self, data: rcdm.Data, settings: Settings, seed: int) -> None:
        shape = {name: getattr(settings, name) for name in ("widths", "patch", "blocks", "attention", "norm")}
        predictor = get_predictor("unet", **shape)
        options = rcdm.Train(
            steps=MOST_STEPS,
            batch_size=settings.batch,
            lr=settings.lr,
            warmup=WARMUP,
            decay=0,
            seed=seed,
            compile=compiles(),
        )
        process = get_process("gaussian", target=settings.target).on(data.space)
        self.trainer = Trainer(data, predictor, process, options, cluster())

    def step(self) -> None:
        self.trainer.advance()

    def model(self) -> rcdm.Model:
        return rcdm.Model(self.trainer.average, self.trainer.process, guidable=True)


class Peer:
    """diffusers' UNet2DModel, DDPMScheduler and EMAModel, with AdamW. Like ours, it may work on patches."""

    def __init__(self, data: rcdm.Data, settings: Settings, seed: int) -> None:
        torch.manual_seed(seed)
        self.space, self.settings, self.device, self.steps = data.space, settings, cluster().device, 0
        channels = data.space.shape[0] * settings.patch**2
        kinds = ["Attn" if level in settings.attention else "" for level in range(len(settings.widths))]
        self.unet = UNet2DModel(
            in_channels=channels,
            out_channels=channels,
            block_out_channels=settings.widths,
            down_block_types=[f"{kind}DownBlock2D" for kind in kinds],
            up_block_types=[f"{kind}UpBlock2D" for kind in reversed(kinds)],
            layers_per_block=settings.blocks,
            add_attention=bool(settings.attention),
            attention_head_dim=None,
            norm_num_groups=4,
            resnet_time_scale_shift="scale_shift",
            num_class_embeds=len(data.space.classes) + 1,
        ).to(self.device, memory_format=torch.channels_last)
        self.run = torch.compile(self.unet, mode="reduce-overhead") if compiles() else self.unet
        self.scheduler = DDPMScheduler()
        self.optimizer = torch.optim.AdamW(self.unet.parameters(), settings.lr, fused=True)
        self.average = EMAModel(self.unet.parameters(), use_ema_warmup=True, power=0.75, foreach=True)
        self.samples, self.labels = (torch.tensor(x, device=self.device) for x in (data.samples, data.labels))

    def _call(self, unet: torch.nn.Module, x: Tensor, k: Tensor, labels: Tensor) -> Tensor:
        return F.pixel_shuffle(unet(F.pixel_unshuffle(x, self.settings.patch), k, labels).sample, self.settings.patch)

    def step(self) -> None:
        batch, device = self.settings.batch, self.device
        rows = torch.randint(len(self.samples), (batch,), device=device)
        x0 = self.space.encode(self.samples[rows])
        labels = self.labels[rows].where(torch.rand(batch, device=device) > 0.1, len(self.space.classes))
        noise, k = torch.randn_like(x0), torch.randint(1000, (batch,), device=device)
        with autocast(device, fastest_precision(device)):
            output = self._call(self.run, self.scheduler.add_noise(x0, noise, k), k, labels)
        wanted = x0 if self.settings.target == "x0" else self.scheduler.get_velocity(x0, noise, k)
        F.mse_loss(output.float(), wanted).backward()
        torch.nn.utils.clip_grad_norm_(self.unet.parameters(), 1.0)
        self.optimizer.param_groups[0]["lr"] = self.settings.lr * rcdm.toolkit.rate_at(
            self.steps, MOST_STEPS, WARMUP, decay=0
        )
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.average.step(self.unet.parameters())
        self.steps += 1

    def model(self) -> rcdm.Model:
        averaged = copy.deepcopy(self.unet)
        self.average.copy_to(averaged.parameters())
        return rcdm.Model.wrap(
            averaged,
            lambda unet, x, t, y: self._call(unet, x, t * 1000 - 1, y.argmax(1)),
            get_process("gaussian", target=self.settings.target),
            self.space.shape,
            self.space.classes,
        )
