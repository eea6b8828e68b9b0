"""Every built-in component, registered as a third party's would be. Each is imported when it is first used."""

from rcdm import hookimpl


def _within(package: str, components: dict[str, str]) -> dict[str, str]:
    return {name: f"{__name__}.{package}.{target}" for name, target in components.items()}


@hookimpl
def rcdm_predictors() -> dict[str, str]:
    return _within(
        "predictors",
        {"unet": "unet:UNet", "uvit": "uvit:UViT", "diffusers": "diffusers:Diffusers", "mixture": "mixture:Mixture"},
    )


@hookimpl
def rcdm_samplers() -> dict[str, str]:
    return _within(
        "samplers",
        {
            "ddpm": "gaussian:DDPM",
            "ddim": "gaussian:DDIM",
            "dpm-solver++": "gaussian:DPMSolver",
            "heun": "gaussian:Heun",
            "euler-maruyama": "gaussian:EulerMaruyama",
            "udm": "unified:Unified",
        },
    )


@hookimpl
def rcdm_error_models() -> dict[str, str]:
    return _within(
        "errors",
        {
            "none": "outputs:NoError",
            "fixed": "outputs:Fixed",
            "random": "outputs:Random",
            "pattern": "outputs:Pattern",
            "drift": "outputs:Drift",
            "gain": "outputs:Gain",
            "input-offset": "inputs:InputOffset",
            "input-noise": "inputs:InputNoise",
            "condition-noise": "inputs:ConditionNoise",
            "label-flip": "inputs:LabelFlip",
            "quantize": "weights:Quantize",
        },
    )


@hookimpl
def rcdm_controllers() -> dict[str, str]:
    return _within(
        "controllers",
        {
            "constant": "constant:Constant",
            "rcdm": "filter:Filter",
            "pid": "pid:PID",
            "observer": "observer:Observer",
            "calibrated": "calibrated:Calibrated",
            "auto": "auto:Auto",
            "dpm-calibration": "published_correctors:DPMCalibration",
            "ptqd": "published_correctors:PTQD",
            "epsilon-scaling": "published_correctors:EpsilonScaling",
            "guidance-interval": "published_guidance:Interval",
            "cfg-rescale": "published_guidance:Rescale",
            "apg": "published_guidance:APG",
        },
    )


@hookimpl
def rcdm_processes() -> dict[str, str]:
    return _within(
        "processes",
        {
            "gaussian": "gaussian:Gaussian",
            "blur": "blur:Blur",
            "mask": "mask:Mask",
            "replace": "replace:Replace",
            "delete": "delete:Delete",
        },
    )


@hookimpl
def rcdm_datasets() -> dict[str, str]:
    return _within(
        "datasets",
        {
            "mnist": "standard:MNIST",
            "fashion-mnist": "standard:FashionMNIST",
            "cifar10": "standard:CIFAR10",
            "folder": "folder:Folder",
            "npz": "npz:Npz",
            "text": "text:Text",
        },
    )


@hookimpl
def rcdm_metrics() -> dict[str, str]:
    return _within(
        "metrics",
        {
            "fid": "pretrained:FID",
            "timm": "pretrained:Timm",
            "mnist": "classifier:MNIST",
            "classifier": "classifier:Classifier",
            "pixels": "features:Pixels",
            "psnr": "psnr:PSNR",
            "text": "text:Text",
        },
    )
