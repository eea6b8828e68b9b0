"""Opening whatever names one model on the command line."""

import json
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from rcdm.base import console
from rcdm.base.exceptions import BadInput
from rcdm.base.storage import RUN_MARKER
from rcdm.config import tables
from rcdm.config.fingerprints import HUB_NAME
from rcdm.config.tables import Table
from rcdm.core import sample_files
from rcdm.core.model import Model
from rcdm.pipelines.loading.single_file import is_single_file
from rcdm.runs import places
from rcdm.runs.placing import Placing
from rcdm.runs.point import Cell
from rcdm.runs.recipe import load_recipe
from rcdm.runs.results import read_results
from rcdm.runs.subject import CHECKPOINT, Subject
from rcdm.sampling.generation import Generation

_ONE_CELL = ("sweep=[]", "evaluate.metrics=[]", "tune.trials=0", "track=[]")
_ROUNDING = 0.05  # of the RMS of a sample, between machines


def open_source(source: str, settings: Sequence[str], placing: Placing | None = None) -> tuple[Cell, Model]:
    """The model that a checkpoint, run, recipe, single file, folder or hub name stands for, and how to sample it.

    It is moved to the device whole, unless `placing` says how a diffusers model is to be loaded.
    """
    path = Path(source).expanduser()
    if (path / RUN_MARKER).exists():
        return _open_run(path, settings, placing)
    recipe = _recipe_for(source)
    return _opened(recipe, settings, placing, isinstance(recipe, Path))[:2]


def _recipe_for(source: str) -> Path | Table:
    path = Path(source).expanduser()
    if path.suffix == ".toml" or (source in tables.shipped() and not path.exists()):
        return tables.find(source)
    on_hub = HUB_NAME.fullmatch(source) and not path.parent.exists() and path.suffix not in (".safetensors", ".gguf")
    foreign = path.is_dir() or on_hub or is_single_file(path)
    return {"predictor": {"name": "diffusers", "model": source} if foreign else {"checkpoint": source}}


def _opened(
    recipe: Path | Table, settings: Sequence[str], placing: Placing | None = None, sets_precision: bool = True
) -> tuple[Cell, Model, Subject]:
    """A recipe's one cell, with its model."""
    (cell,) = load_recipe(recipe, [*settings, *_ONE_CELL]).cells
    if cell.origin.train:
        raise BadInput(f"{recipe} trains a model: run it first, then give its run folder here")
    predictor, load = cell.origin.predictor, None
    if placing and hasattr(predictor, "repository"):
        sets_precision |= any(tables.parse_setting(x)[0] in ("predictor", "predictor.weights") for x in settings)
        load = partial(placing.load, predictor, sets_precision)
    with tempfile.TemporaryDirectory() as scratch:
        subject = Subject([cell], Path(scratch), load=load)
        return cell, subject.model if placing and placing.dry else subject.model_for(cell), subject


def _open_run(folder: Path, settings: Sequence[str], placing: Placing | None) -> tuple[Cell, Model]:
    """A run's model, with the process, sampler and precision that the run used."""
    records = read_results(folder)["cells"]
    models = {json.dumps(_predictor(record), ensure_ascii=False) for record in records}
    if len(models) > 1:
        raise BadInput(f"{folder} holds {len(models)} models; name one of them: {', '.join(sorted(models))}")
    first, config = records[0], records[0]["config"]
    changed = {tables.parse_setting(setting)[0] for setting in settings}
    if len({record["labels"]["sampler"] for record in records}) > 1 and not any("sampler" in key for key in changed):
        console.say(f"The run has several samplers. Using its first, {first['labels']['sampler']}; see --set sampler=")
    table = {
        "predictor": _predictor(first),
        "process": config["process"],
        "sampler": config["sampler"],
        "evaluate": {key: config["evaluate"][key] for key in ("precision", "batch_size")},
    }
    recipe = places.restored(tables.located(table, str(folder / "results.json"), folder.absolute()))
    cell, model, subject = _opened(recipe, settings, placing)
    own_choice = changed & {"predictor", *(f"predictor.{key}" for key in ("name", "checkpoint", "model", "revision"))}
    if not (own_choice or (placing and placing.dry) or _is_unchanged(first, folder, recipe, subject.weights)):
        raise BadInput(
            f"the model that {folder} used ({first['labels']['predictor']}) has been replaced since; "
            "run the recipe again, or name the model itself to use it as it is now"
        )
    return cell, model


def _predictor(record: Table) -> Table:
    predictor = record["config"]["predictor"]
    if record["model"]:
        signature = {"signature": predictor["signature"]} if "signature" in predictor else {}
        return {"checkpoint": f"./{record['model']}/{CHECKPOINT}", **signature}
    if "checkpoint" in predictor:  # it brings its own architecture
        return {key: predictor[key] for key in ("checkpoint", "signature") if key in predictor}
    return predictor


def _is_unchanged(record: Table, folder: Path, recipe: Table, weights: str | None) -> bool:
    if "weights" in record:
        return record["weights"] == weights
    # Format 1 kept no digest of the weights, so the run's first clean sample is made again.
    # Tokens are not compared, since the least difference in rounding changes every later draw.
    config, stored = record["config"], folder / record["clean"]["samples"]
    if record["model"] or record["space"]["vocabulary"] or record["clean"]["status"] != "ok" or not stored.exists():
        return True
    cell, model, _ = _opened(recipe | {"controller": config["evaluate"]["clean"]}, ())
    made = Generation(model, cell.sampler, (), cell.controller, config["seed"], cell.evaluate.precision).batch(range(1))
    before = next(sample_files.stream(stored, sample_files.array_name(model.shown), 1)).astype(float)
    return before.shape == made.samples.shape and bool(
        np.linalg.norm(made.samples - before) <= _ROUNDING * np.linalg.norm(before)
    )
