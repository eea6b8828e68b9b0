"""The command line. Nothing here imports torch, so that help and listings answer at once."""

import importlib
import signal
import sys
import time
from pathlib import Path
from typing import Any

import click

from rcdm.base.exceptions import BadInput, RunFailed
from rcdm.cli.encoding import spell_out_unprintable

_PATH = click.Path(path_type=Path)
_SOURCE = "SOURCE is a checkpoint, a builtin: name, a run folder, a recipe, or a diffusers model or pipeline."
_FAILED_CHECK = 3
_settings = click.option(
    "--set",
    "settings",
    multiple=True,
    metavar="KEY=VALUE",
    help="Override a recipe key. VALUE is TOML, or a bare word.",
)
_prompts = click.option("--prompts", type=_PATH, metavar="FILE", help="A pipeline's prompts, one on each line.")
_signature = click.option(
    "--signature", metavar="FILE", help="The healthy network's signature or checkpoint, or 'none'."
)
_healthy = click.option("--healthy", metavar="SOURCE", help="The healthy network itself.")
_repair = click.option("--repair", type=_PATH, metavar="FILE", help="Apply a repair that `rcdm repair` wrote.")
_network = click.option(
    "--network", type=_PATH, metavar="PATH", help="A file or folder whose network takes the place of SOURCE's own."
)
_samples = click.option("--samples", type=int, metavar="N", help="Healthy samples to make; by default, by the size.")
_memory = click.option("--memory", metavar="SIZE", help="The most device memory to use, such as 20GB.")
_dry_run = click.option("--dry-run", is_flag=True, help="Estimate memory, disk and time, from shapes alone.")


def _prepared(module: str) -> Any:
    """A module of commands that compute. Importing it is slow, and the process is ours to tune."""
    from rcdm.base.devices import keep_freed_memory

    keep_freed_memory()
    return importlib.import_module(f"rcdm.cli.{module}")


class _Command(click.Command):
    """Turns the expected failures into a message and an exit status."""

    def invoke(self, context: click.Context) -> Any:
        spell_out_unprintable()
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # a scheduler's stop is treated as Ctrl-C
        try:
            return super().invoke(context)
        except BrokenPipeError:
            raise
        except (BadInput, RunFailed, OSError) as error:
            click.echo(f"error: {error}", err=True)
            sys.exit(2 if isinstance(error, BadInput) else 1)
        except KeyboardInterrupt:
            sys.exit("Stopped. Give the same command to carry on.")


@click.group(context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(package_name="rcdm", message="rcdm %(version)s")
def main() -> None:
    """Find the fault in a diffusion model, measure the damage, and repair it.

    Start with: rcdm run quickstart
    """


main.command_class = _Command


@main.command()
@click.argument("recipe")
@click.option("--out", type=_PATH, metavar="DIR", help="The run folder; by default runs/RECIPE.")
@_settings
@click.option("--dry-run", is_flag=True, help="List the cells and estimate the time.")
def run(recipe: str, out: Path | None, settings: tuple[str, ...], dry_run: bool) -> None:
    """Train, sample, score and report.

    RECIPE is a TOML file, or the name of a shipped recipe. The same command resumes a stopped run.
    """
    from rcdm.config.tables import find

    file = find(recipe)  # a mistyped name is refused before torch is imported
    started = time.perf_counter()
    _prepared("runs").run(file, out, settings, dry_run, started)


@main.command()
@click.argument("kind", required=False)
@click.argument("name", required=False)
def plugins(kind: str | None, name: str | None) -> None:
    """List what is installed, or show one plugin's options.

    KIND is predictor, sampler, error, controller, process, data, metric, format or part.
    """
    from rcdm.cli import listing

    listing.plugins(kind, name)


@main.command()
def recipes() -> None:
    """List the shipped recipes."""
    from rcdm.cli import listing

    listing.recipes()


@main.command(epilog=_SOURCE)
@click.argument("source")
@click.option("--out", type=_PATH, default="samples", metavar="DIR", help="Where the files go.")
@click.option("--class", "label", metavar="NAME", help="One class; by default each in turn.")
@click.option("--count", type=click.IntRange(min=1), default=10, help="How many.")
@click.option("--prompt", "texts", multiple=True, metavar="TEXT", help="A pipeline's prompt. It may be repeated.")
@_prompts
@_network
@_repair
@_settings
def sample(texts: tuple[str, ...], prompts: Path | None, **options: Any) -> None:
    """Write samples as PNG files, or as text."""
    if texts and prompts:
        raise BadInput("give either --prompt or --prompts, not both")
    _prepared("models").sample(prompts=texts or prompts, **options)


@main.command(epilog=_SOURCE)
@click.argument("source")
@click.option("--out", type=_PATH, default="signature.safetensors", metavar="FILE", help="A new file.")
@click.option("--probes", type=click.IntRange(max=1024), help="Samples whose calls are kept; by default 8 to 40.")
@_prompts
@_settings
def signature(**options: Any) -> None:
    """Record a network's signature while it is healthy."""
    _prepared("models").signature(**options)


@main.command(epilog=_SOURCE)
@click.argument("source")
@_signature
@_healthy
@_network
@_prompts
@_repair
@click.option("--plot", type=_PATH, metavar="FILE", help="Where the plot goes; by default a new diagnosis.png.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object, and nothing else.")
@click.option("--check", is_flag=True, help="Exit with status 3 if the network is faulty.")
@click.option("--min-psnr", type=float, metavar="DB", help="Exit with status 3 if the samples' PSNR is below this.")
@_samples
@_memory
@_dry_run
@_settings
def diagnose(**options: Any) -> None:
    """Say whether a network or pipeline is faulty, in what way, and in which part."""
    if not _prepared("diagnosing").diagnose(**options):
        sys.exit(_FAILED_CHECK)


@main.command(epilog=_SOURCE)
@click.argument("source")
@_signature
@_healthy
@_network
@_prompts
@click.option("--out", type=_PATH, default="repair.safetensors", metavar="FILE", help="A new file.")
@click.option("--steps", type=click.IntRange(min=0), help="Gradient steps; by default they follow the network's size.")
@click.option("--format", type=click.Choice(["rcdm", "lora"]), default="rcdm", help="A lora loads without rcdm.")
@click.option("--no-bias", is_flag=True, help="Fit no biases, for a loader of LoRAs that takes none.")
@click.option("--size", metavar="SIZE", help="The most bytes of the file, such as 300MB.")
@_samples
@_memory
@_dry_run
@_settings
def repair(**options: Any) -> None:
    """Fit a repair for a degraded network, and write it to a small file."""
    _prepared("repairing").repair(**options)


@main.command(epilog=_SOURCE)
@click.argument("source")
@click.option("--bits", type=float, metavar="B", help="The whole file's bits for each parameter, at most.")
@click.option("--size", metavar="SIZE", help="The file's size at most, such as 6.5GB.")
@click.option("--min-psnr", type=float, metavar="DB", help="The least PSNR against the healthy network's samples.")
@click.option("--format", metavar="NAME", help="sdnq, gguf, comfy, onnx or a plugin's; by default --out decides.")
@_prompts
@click.option("--out", type=_PATH, required=True, metavar="PATH", help="A new file or folder.")
@_samples
@_memory
@_dry_run
@_settings
def compress(**options: Any) -> None:
    """Write the most faithful network for its size, in a file that loads without rcdm.

    Give one of --bits, --size and --min-psnr.
    """
    _prepared("compressing").compress(**options)


@main.command()
@click.argument("real", type=_PATH)
@click.argument("generated", type=_PATH)
@click.option("--metric", default="fid", help="fid, timm, mnist, pixels, or a plugin's.")
@click.option("--set", "settings", multiple=True, metavar="KEY=VALUE", help="An option of the metric.")
def score(real: Path, generated: Path, metric: str, settings: tuple[str, ...]) -> None:
    """Compare a folder of generated images with a folder of real ones."""
    _prepared("scores").score(real, generated, metric, settings)


@main.command()
@click.argument("folder", type=_PATH)
@click.option(
    "--export", type=_PATH, metavar="DIR", help="Also write LaTeX and Markdown tables, and PDF and SVG figures."
)
def report(folder: Path, export: Path | None) -> None:
    """Print a finished run's table, and write its report again."""
    from rcdm.cli import runs

    runs.report(folder, export)
