"""The contract of a repair's part."""

import json
from collections.abc import Iterator
from functools import cache, partial

import torch
from attrs import evolve
from torch import Tensor

from rcdm.base.exceptions import BadInput
from rcdm.base.noise import seeded_torch
from rcdm.base.tensor_files import tensor_digest
from rcdm.base.trees import Tree, leaves, pack_tree, unpack_tree
from rcdm.calibration.budget import Budget
from rcdm.calibration.trajectories import calibrate
from rcdm.core.model import Model
from rcdm.core.program import Program
from rcdm.core.query import Query
from rcdm.core.signature import Signature
from rcdm.diagnosis.examination import examine
from rcdm.diagnosis.layers import LayerComparison
from rcdm.registry import get_error_model
from rcdm.repairs.applying import applied
from rcdm.repairs.part import Evidence, FittedPart, RepairPart
from rcdm.sampling.injection import Faulty
from rcdm.sampling.program import model_program
from rcdm.testing.rules import require

_FAULTS = ("fixed", "input-scale", "step-cache", "random")
_BUDGET = Budget(samples=4, steps=2)


@torch.no_grad()
def check_part(part: RepairPart, degraded: Model | None, oracle: Model, layered: Model) -> None:
    """`degraded` carries its healthy signature. Without it, common faults are tried on the two healthy models."""
    fits = ((evidence, part.fit(evidence)) for evidence in _cases(part, degraded, oracle, layered))
    evidence, data = next(((evidence, data) for evidence, data in fits if data is not None), (None, None))
    if evidence is None:
        raise AssertionError("it fits none of the faults tried; give `check` a degraded model with its signature")
    stored = _stored(data)
    rows = [row.flatten() for seen in evidence.probes for x in (seen.query.x, seen.healthy, seen.answer) for row in x]
    require(not any(_holds(x, rows) for x in leaves(data)), "the data must hold no query and no answer")
    require(part.sentence(stored).strip(), "`sentence` must say what the part does")

    program = model_program(layered if part.stage == "layers" else degraded or oracle)
    query = evidence.probes[0].query
    assert program.module is not None
    before = tensor_digest(program.module.state_dict() | {"x": query.x}), list(map(type, program.module.modules()))
    plain, whole = program.ask(query), _answer(part, data, program, query, 0)
    require(whole.shape == plain.shape and whole.isfinite().all(), "the prediction must be finite, and keep its shape")
    require(torch.equal(whole, _answer(part, stored, program, query, 1)), "stored data must give the same prediction")
    alone = _answer(part, data, program, query[-1:], 0)
    require(torch.allclose(whole[-1:], alone, atol=5e-3), "a row must not depend on the others in its batch")
    after = tensor_digest(program.module.state_dict() | {"x": query.x}), list(map(type, program.module.modules()))
    restored = after == before and torch.equal(program.ask(query), plain)
    require(restored, "after `close` the network and the query must be as they were")


def _cases(part: RepairPart, degraded: Model | None, oracle: Model, layered: Model) -> Iterator[Evidence]:
    if part.stage == "layers":
        program, healthy = Faulty(layered, get_error_model("quantize")).program(), model_program(layered)
        calibration, comparison = calibrate(healthy, _BUDGET), LayerComparison.of(program, healthy)
        yield evolve(_evidence(program, calibration.signature), comparison=comparison, calibration=calibration)
    elif degraded:
        yield _evidence(model_program(degraded), degraded.signature)
    else:
        yield from (_under(fault, oracle) for fault in _FAULTS)


@cache
def _under(fault: str, oracle: Model) -> Evidence:
    return _evidence(Faulty(oracle, get_error_model(fault)).program(), oracle.signature)


def _evidence(program: Program, signature: Signature | None) -> Evidence:
    if signature is None:
        raise BadInput("the degraded model must carry the signature of the healthy one")
    findings = cache(partial(examine, program, signature))
    return Evidence(
        program=program, signature=signature, examine=findings, observe=lambda: findings().before, steps=_BUDGET.steps
    )


def _stored(data: Tree) -> Tree:
    try:
        header, tensors = pack_tree(data)
    except BadInput as error:
        raise AssertionError(f"broken contract: the data must be storable, and {error}") from error
    return unpack_tree(json.loads(json.dumps(header)), {name: x.clone() for name, x in tensors.items()})


def _holds(x: Tensor, rows: list[Tensor]) -> bool:
    if not x.numel() or x.numel() % len(rows[0]):
        return False
    return bool(torch.cdist(x.float().reshape(-1, len(rows[0])), torch.stack(rows).float(), p=torch.inf).min() < 1e-2)


def _answer(part: RepairPart, data: Tree, program: Program, query: Query, seed: int) -> Tensor:
    with seeded_torch(seed), applied([FittedPart(part, data)], program) as repaired:
        return repaired.ask(query)
