"""Other quantisers, each searching its own settings within a budget of bytes. compress_plans.py counts the bytes."""

import copy
import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from compress_plans import (
    BITS,
    GROUPS,
    PROTECTIONS,
    Candidate,
    Codes,
    Judge,
    Plan,
    by_nearest,
    file_size,
    layers_in,
    mixed_plan,
    plain_gptq,
    protected,
    random_projection,
    size_of,
    uniform_plans,
    with_weights,
)
from compress_subjects import Arguments, Subject, described
from torch import Tensor, nn

_FINALISTS = 2
_RANKS = (4, 16)
_ALGORITHMS: dict[str, Arguments] = {
    "max": {"method": "max"},
    "MSE": {"method": "mse", "start_multiplier": 0.4, "stop_multiplier": 1.0, "step_size": 0.1},
    "GPTQ": {"method": "gptq", "perc_damp": 0.01},
    "AWQ": {"method": "awq_full", "max_tokens_per_batch": 32, "shrink_step": 0.1},
}
_SEARCHED = [*(Codes(bits, 128) for bits in BITS), *(Codes(bits, 32) for bits in (3, 4))]
_BISECTIONS = 6
_AUTO_ROUND_SIDES = 32  # it leaves a layer alone unless both its sides divide by this


class Unreachable(Exception):
    """A peer cannot make this network in the budget."""


def _has_convolutions(subject: Subject) -> bool:
    return any(isinstance(layer, nn.Conv2d) for layer in subject.network.modules())


def _finalists(
    subject: Subject, judge: Judge, fits: Callable[[Plan], bool], zero_points: tuple[bool, ...] = (False,)
) -> list[tuple[str, Plan]]:
    """The uniform plans that do best with the nearest codes. A costly method is run only on those."""
    if _has_convolutions(subject):
        raise Unreachable("it leaves convolutions alone")
    plans = [plan for zero_point in zero_points for plan in uniform_plans(subject.network, fits, zero_point)]
    return sorted(plans, key=lambda plan: -judge(by_nearest(subject.network, *plan)))[:_FINALISTS]


def _quantiser(name: str, codes: Codes) -> Arguments:
    options = {"num_bits": codes.bits, "block_sizes": {1: codes.group, "type": "static"}, "narrow_range": False}
    return {"quantizer_name": f"{name}weight_quantizer", "cfg": options}


def _modelopt(subject: Subject, plan: Plan, algorithm: Arguments) -> nn.Module:
    import modelopt.torch.quantization as mtq

    def calibrate(network: nn.Module) -> None:
        """AWQ runs each layer a dozen times a call, so it gets one call of each timestep."""
        each_step = {float(kwargs["timestep"][0]): (args, kwargs) for args, kwargs in subject.calibration}
        for args, kwargs in subject.calibration if algorithm["method"] == "gptq" else each_step.values():
            network(*args, **kwargs)

    network, entries = copy.deepcopy(subject.network), [{"quantizer_name": "*", "enable": False}]
    for name, codes in plan.items():
        weight = network.get_parameter(f"{name}.weight")
        entry = _quantiser(f"{name}.", codes)
        entry["cfg"]["block_sizes"] = {
            -1 if weight.ndim == 2 else 1: min(codes.group, weight.shape[1]),
            "type": "static",
        }
        entries.append(entry)
    needs_calls = algorithm["method"] not in ("max", "mse")
    network = mtq.quantize(network, {"quant_cfg": entries, "algorithm": algorithm}, calibrate if needs_calls else None)

    def folded(name: str, _: Tensor) -> Tensor:
        """The library's own `fold_weight` fails on the layers that SVDQuant skips."""
        layer = network.get_submodule(name)
        weight = layer.weight_quantizer(layer.weight)
        if (down := getattr(layer.weight_quantizer, "svdquant_lora_a", None)) is not None:
            weight = weight + layer.weight_quantizer.svdquant_lora_b @ down
        smoothing = layer.input_quantizer.pre_quant_scale
        return weight if smoothing is None else weight * smoothing

    return with_weights(subject.network, plan, folded)


def modelopt_uniform(method: str, subject: Subject, budget: int, judge: Judge) -> Candidate:
    size = functools.partial(size_of, subject.network, smoothed=method == "AWQ")
    candidates = [
        Candidate.of(f"{method}, {name}", size(plan), functools.partial(_modelopt, subject, plan, _ALGORITHMS[method]))
        for name, plan in _finalists(subject, judge, lambda plan: size(plan) <= budget)
    ]
    return max(candidates, key=judge)


def modelopt_svdquant(subject: Subject, budget: int, judge: Judge) -> Candidate:
    """Layers outside the blocks and modulation layers get no low-rank term, as in the paper."""
    network, skipped = subject.network, protected(subject.network, PROTECTIONS[-1])

    def at_rank(rank: int) -> list[Candidate]:
        ranks = {name: rank for name in layers_in(network) if name not in skipped}
        size = functools.partial(size_of, network, smoothed=True, ranks=ranks)
        algorithm = {"method": "svdquant", "lowrank": rank, "skip_layers": skipped}
        return [
            Candidate.of(f"rank {rank}, {name}", size(plan), functools.partial(_modelopt, subject, plan, algorithm))
            for name, plan in _finalists(subject, judge, lambda plan: size(plan) <= budget)[:1]
        ]

    return max((candidate for rank in _RANKS for candidate in at_rank(rank)), key=judge)


@functools.lru_cache(1)
def _searched(subject: Subject) -> Arguments:
    import modelopt.torch.quantization as mtq

    formats = [
        {
            "quant_cfg": [{"quantizer_name": "*", "enable": False}, _quantiser("*", codes)],
            "algorithm": "max",
            "effective_bits": codes.bits + 16 / codes.group,
        }
        for codes in _SEARCHED
    ]
    torch.manual_seed(0)
    with torch.enable_grad():
        return mtq.auto_quantize(
            copy.deepcopy(subject.network),
            {"effective_bits": 4.5},
            formats,
            subject.calibration,
            forward_step=lambda network, call: network(*call[0], **call[1])[0],
            loss_func=lambda output, _: random_projection(output),
            num_calib_steps=1,  # only weights are quantised, and their ranges need no data
            num_score_steps=subject.scored_calls,
        )[1]


def modelopt_auto(subject: Subject, budget: int, judge: Judge) -> Candidate:
    """`auto_quantize` chooses each layer's type, and then the best of the library's methods chooses the codes."""
    import modelopt.torch.quantization as mtq

    @functools.cache
    def plan_at(bits: float) -> Plan:
        config = mtq.get_auto_quantize_config(_searched(subject), {"effective_bits": bits}, algorithm="max")
        return {
            x["quantizer_name"].removesuffix(".weight_quantizer"): Codes(
                x["cfg"]["num_bits"], x["cfg"]["block_sizes"][1]
            )
            for x in config["quant_cfg"]
            if "cfg" in x
        }

    def candidate(method: str) -> Candidate:
        size = functools.partial(size_of, subject.network, smoothed=method == "AWQ")
        high = 8 * budget / subject.network.num_parameters()
        low = high - 1
        for _ in range(_BISECTIONS):
            middle = (low + high) / 2
            low, high = (middle, high) if size(plan_at(middle)) <= budget else (low, middle)
        build = functools.partial(_modelopt, subject, plan_at(low), _ALGORITHMS[method])
        return Candidate.of(f"{low:.2f} effective bits, then {method}", size(plan_at(low)), build)

    methods = ("max", "MSE") if _has_convolutions(subject) else ("MSE", "GPTQ", "AWQ")
    return max(map(candidate, methods), key=judge)


def _auto_round(subject: Subject, plan: Plan) -> nn.Module:
    from auto_round import AutoRound
    from auto_round.algorithms.block_runner import register_diffusion_output

    network, calls = copy.deepcopy(subject.network), subject.calibration
    register_diffusion_output(type(network.transformer_blocks[0]).__name__, ["hidden_states", "encoder_hidden_states"])
    pipeline = subject.using(network)
    pipeline._autoround_pipeline_fn = lambda _, places, **__: network(*calls[places[0]][0], **calls[places[0]][1])
    layers = {
        name: {
            "bits": x.bits,
            "group_size": min(x.group, network.get_submodule(name).in_features),
            "sym": not x.zero_point,
        }
        for name, x in plan.items()
    }
    tuner = AutoRound(
        pipeline,
        layer_config=layers,
        dataset=[([place], [place]) for place in range(len(calls))],
        nsamples=len(calls),
        batch_size=1,  # one call, of several rows
        device_map="cpu",
        amp=False,
        enable_torch_compile=False,
        low_cpu_mem_usage=False,
    )
    with torch.enable_grad():
        network, used = tuner.quantize()
    assert {name: x["bits"] for name, x in used.items() if x["bits"] < 16} == {name: x.bits for name, x in plan.items()}
    return network


def auto_round(subject: Subject, budget: int, judge: Judge) -> Candidate:
    """Its default 200 steps a block, on the one best plan. It mixes no types in a pipeline, so it may borrow a mix."""
    network = subject.network
    left = {
        name: x.weight for name, x in layers_in(network).items() if any(n % _AUTO_ROUND_SIDES for n in x.weight.shape)
    }

    def taken(plan: Plan) -> Plan:
        return {name: codes for name, codes in plan.items() if name not in left}

    plans = _finalists(subject, judge, lambda plan: size_of(network, taken(plan)) <= budget, (False, True))
    room = budget - 2 * sum(x.numel() for x in left.values())
    plans.append((f"the types of plain-gptq in {room} bytes", mixed_plan(subject, room)))
    name, plan = max(plans, key=lambda plan: judge(by_nearest(network, *plan)))
    build = functools.partial(_auto_round, subject, taken(plan))
    return Candidate.of(f"200 steps, {name}", size_of(network, taken(plan)), build)


def _sdnq_quantised(network: nn.Module, options: Arguments) -> nn.Module:
    from sdnq import SDNQConfig, sdnq_post_load_quant

    options = dict(options)
    precise = [f"{name}.weight" for name in protected(network, options.pop("layers_at_8_bits", "no"))]
    torch.manual_seed(0)
    config = SDNQConfig(
        quant_conv=True,
        add_skip_keys=False,
        minimum_allowed_numel=0,
        minimum_allowed_channel_size=16,
        modules_quant_config={
            name: {"weights_dtype": "int8", "group_size": -1, "use_codebook": False} for name in precise
        },
        weights_dtype_order=[*(f"uint{bits}" for bits in BITS[:-1]), "int8"],
        **options,
    )
    return sdnq_post_load_quant(network, quantization_config=config)


def _sdnq_size(network: nn.Module) -> int:
    """Its own tensors, with every float in 16 bits."""
    return file_size({name: x.numel() * min(x.itemsize, 2) for name, x in network.state_dict().items()})


def sdnq(subject: Subject, budget: int, judge: Judge) -> Candidate:
    """Each option is tried in turn, at the most bits and the smallest groups that then fit, and is kept if it helps."""
    from sdnq.dequantizer import dequantize_sdnq_model

    shapes = copy.deepcopy(subject.network).to("meta")

    def candidate(options: Arguments, size: int) -> Candidate:
        def build() -> nn.Module:
            network = _sdnq_quantised(copy.deepcopy(subject.network), options)
            assert _sdnq_size(network) == size
            return dequantize_sdnq_model(network)

        return Candidate.of(described(options), size, build)

    def fitted(style: Arguments) -> tuple[Arguments, int] | None:
        style = dict(style)
        signed, fewer = style.pop("signed", False), style.pop("fewer_bits", 0)
        for bits in reversed(BITS[: int(8 * budget / subject.network.num_parameters()) - 1]):
            found = None
            for group in (-1, *reversed(GROUPS)):
                options = {"weights_dtype": f"{'' if signed else 'u'}int{bits}", "group_size": group} | style
                if (size := _sdnq_size(_sdnq_quantised(copy.deepcopy(shapes), options))) > budget:
                    break
                found = options, size
            if found and (fewer := fewer - 1) < 0:
                return found
        return None

    def dynamic(options: Arguments) -> list[Candidate]:
        """The least threshold that fits, for its own choice of a type for each layer."""
        found, (low, high) = [], (math.log(0.02), math.log(0.6))
        for _ in range(_BISECTIONS):
            middle = (low + high) / 2
            own = options | {"weights_dtype": "uint2", "use_dynamic_quantization": True}
            own["dynamic_loss_threshold"] = round(math.exp(middle), 4)
            size = _sdnq_size(_sdnq_quantised(copy.deepcopy(subject.network), own))
            found, low, high = ([candidate(own, size)], low, middle) if size <= budget else (found, middle, high)
        return found

    changes: list[Arguments] = [
        {},
        {"scale_dtype": "uint8"},
        {"use_hadamard": True},
        *({"layers_at_8_bits": protection} for protection in PROTECTIONS[1:]),
        {"fewer_bits": 1},
        {"use_svd": True, "svd_rank": 8},
        {"signed": True},
        {"signed": False, "use_codebook": True},
    ]
    style: Arguments = {}
    best: Any = None
    for change in changes:
        if (found := fitted(style | change)) and (best is None or judge(candidate(*found)) > judge(candidate(*best))):
            style, best = style | change, found
    return max([candidate(*best), *dynamic(best[0] | {"use_codebook": False})], key=judge)


PEERS: dict[str, Callable[[Subject, int, Judge], Candidate]] = {
    "plain-gptq": plain_gptq,
    "sdnq": sdnq,
    "modelopt-auto": modelopt_auto,
    "modelopt-gptq": functools.partial(modelopt_uniform, "GPTQ"),
    "modelopt-awq": functools.partial(modelopt_uniform, "AWQ"),
    "modelopt-svdquant": modelopt_svdquant,
    "auto-round": auto_round,
}
