"""The command line. Nothing here imports torch, so that help and listings answer at once."""

import importlib.metadata
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from rcdm.exceptions import BadInput, RunFailed

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)

Settings = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Override a recipe key. VALUE is TOML, or a bare word.")
]
Source = Annotated[str, Argument(help="A checkpoint, a builtin: name, a run folder, a recipe or a diffusers model.")]


def _version(asked: bool) -> None:
    if asked:
        print("rcdm", importlib.metadata.version("rcdm"))
        raise typer.Exit


@app.callback()
def _root(version: Annotated[bool, Option("--version", callback=_version, help="Show the version.")] = False) -> None:
    """Inject a fault into a diffusion model, measure the damage, and cancel it. Start with: rcdm run quickstart"""


@app.command()
def run(
    recipe: Annotated[str, Argument(help="A TOML file, or the name of a shipped recipe.")],
    out: Annotated[Path | None, Option(metavar="DIR", help="The run folder; by default runs/RECIPE.")] = None,
    settings: Settings = None,
    dry_run: Annotated[bool, Option("--dry-run", help="List the cells and estimate the time.")] = False,
) -> None:
    """Train, sample, score and report. The same command resumes a stopped run."""
    from rcdm.tables import find

    file = find(recipe)  # a mistyped name is refused before torch is imported
    from rcdm.commands import run

    run.run(file, out, settings or [], dry_run)


@app.command()
def plugins(
    kind: Annotated[
        str | None, Argument(help="predictor, sampler, error, controller, process, data or metric.")
    ] = None,
    name: Annotated[str | None, Argument(help="Show this one's options.")] = None,
) -> None:
    """List what is installed, or show one plugin's options."""
    from rcdm.commands import listing

    listing.plugins(kind, name)


@app.command()
def recipes() -> None:
    """List the shipped recipes."""
    from rcdm.commands import listing

    listing.recipes()


@app.command()
def sample(
    source: Source,
    out: Annotated[Path, Option(metavar="DIR", help="Where the files go.")] = Path("samples"),
    label: Annotated[str | None, Option("--class", metavar="NAME", help="One class; by default each in turn.")] = None,
    count: Annotated[int, Option(help="How many.")] = 10,
    settings: Settings = None,
) -> None:
    """Write samples as PNG files, or as text."""
    from rcdm.commands import models

    models.sample(source, out, label, count, settings or [])


@app.command()
def signature(
    source: Source,
    out: Annotated[Path, Option(metavar="FILE", help="A new file.")] = Path("signature.safetensors"),
    probes: Annotated[int | None, Option(help="Probes at each time; by default 8 to 32.")] = None,
    settings: Settings = None,
) -> None:
    """Record a network's signature while it is healthy."""
    from rcdm.commands import models

    models.signature(source, out, probes, settings or [])


@app.command()
def diagnose(
    source: Source,
    signature: Annotated[
        str | None, Option(metavar="FILE", help="The healthy signature or checkpoint, or 'none'.")
    ] = None,
    plot: Annotated[Path, Option(metavar="FILE", help="Where the plot goes.")] = Path("diagnosis.png"),
    settings: Settings = None,
) -> None:
    """Say what is wrong with a network, and which controller to use."""
    from rcdm.commands import models

    models.diagnose(source, signature, plot, settings or [])


@app.command()
def score(
    real: Annotated[Path, Argument(help="A folder of real images.")],
    generated: Annotated[Path, Argument(help="A folder of images to judge.")],
    metric: Annotated[str, Option(help="fid, timm, mnist, pixels, or a plugin's.")] = "fid",
    settings: Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="An option of the metric.")] = None,
) -> None:
    """Compare two folders of images."""
    from rcdm.commands import score

    score.score(real, generated, metric, settings or [])


@app.command()
def report(folder: Annotated[Path, Argument(help="A run folder.")]) -> None:
    """Print a finished run's table, and write its report again."""
    from rcdm.commands import run

    run.report(folder)


def main(arguments: list[str] | None = None) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # a scheduler's stop is treated as Ctrl-C
    try:
        app(arguments, prog_name="rcdm")
    except (BadInput, RunFailed, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, BadInput) else 1)
    except SystemExit as stop:
        if stop.code != 128 + signal.SIGINT:
            raise
        print("Stopped. The same command carries on from here.", file=sys.stderr)
        sys.exit(1)


def main_run() -> None:
    main(["run", *sys.argv[1:]])
