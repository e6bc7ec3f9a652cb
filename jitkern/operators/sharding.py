"""DTensor's rules for gemm and attention. The first call on a DTensor imports this, since DTensor loads slowly.

A rule names each tensor's dimensions, as einsum does, and those that may be split. A tensor that lacks the split
dimension is replicated if it is an argument, and a partial sum if it is a result.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from math import prod
from typing import Any, NamedTuple

from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard
from torch.distributed.tensor._op_schema import OpSchema, OpStrategy, RuntimeSchemaInfo
from torch.distributed.tensor._ops.utils import expand_to_full_mesh_op_strategy

from jitkern.errors import JitkernError
from jitkern.fp8 import FP8_TYPES
from jitkern.operators.operation import OPERATIONS, Operator
from jitkern.operators.schema import Arguments

Dims = Sequence[str | int | None]


class Rule(NamedTuple):
    arguments: Mapping[str, Dims]
    results: Sequence[Dims | None]
    splits: Dims
    even: Mapping[str, int]  # dimensions that split only where the ranks divide this number
    addend: str | None = None  # an argument that is added to a partial sum, so only once over all the ranks


def _gemm(given: Arguments) -> Rule:
    a, b, gate = given["a"].shape, given["b"].shape, given["gate"]
    if given["out_dtype"] in FP8_TYPES:
        raise JitkernError("gemm on DTensors cannot return an Fp8; call it on their to_local()")
    batch = range(2 - max(len(a), len(b)), 0)
    left, right = ([dim if shape[dim - 2] != 1 else None for dim in range(2 - len(shape), 0)] for shape in (a, b))
    splits: list[str | int] = [*[dim for dim in batch if dim in left or dim in right], "m"]
    splits += [] if gate == "halves" else ["n"]
    splits += [] if gate or given["activation"] else ["k"]
    arguments: dict[str, Dims] = {"a": [*left, "m", "k"], "b": [*right, "k", "n"], "bias": "n"}
    return Rule(arguments, [[*batch, "m", "n"], None], splits, {"n": b[-1] // 2} if gate else {}, "bias")


def _activate_backward(given: Arguments) -> Rule:
    """As gemm's backward pass calls it."""
    even = {"n": given["grad"].shape[-1]} if given["gate"] else {}
    return Rule({"grad": "mn", "x": "mn"}, ["mn", None, None], "m" if given["gate"] == "halves" else "mn", even)


def _attention(given: Arguments) -> Rule:
    """Whole sequences of a padded batch, or whole groups of heads."""
    batch = "b" if given["cu_seqlens_q"] is None else ""
    rows, lse = f"{batch}.h.", f"{batch}h."
    arguments = {
        **dict.fromkeys(("q", "k", "v", "out", "dout"), rows),
        **dict.fromkeys(("lse", "dlse"), lse),
        **dict.fromkeys(("q_lengths", "k_lengths", "k_starts"), "b"),
        "sinks": "h",
    }
    results = [rows, lse if given.get("return_lse") else None]
    return Rule(arguments, results, f"{batch}h", {"h": given["k"].shape[-2]})


def _attention_backward(given: Arguments) -> Rule:
    rule = _attention(given)
    return rule._replace(results=[*[rule.arguments["q"]] * 3, None if given["sinks"] is None else "h"])


def _strategy(operator: Operator, describe: Callable[[Arguments], Rule], call: OpSchema) -> OpStrategy:
    given = operator.operation.defaults | dict(zip(operator.schema.names, call.args_schema, strict=False))
    rule, mesh = describe(given), call.get_mesh_from_args()
    names = [name for name in operator.schema.names if isinstance(given.get(name), OpStrategy)]
    arguments = [tuple(rule.arguments.get(name, ())) for name in names]

    choices: list[list[Placement | None]] = [[None if x is None else Replicate() for x in (*rule.results, *names)]]
    for split in rule.splits:
        results = [None if dims is None else _placement(dims, split, Partial()) for dims in rule.results]
        others = [Partial() if name == rule.addend and results[0] == Partial() else Replicate() for name in names]
        choices.append(results + [_placement(dims, split, x) for dims, x in zip(arguments, others, strict=True)])

    def splits_evenly(specs: Sequence[Any], _: object) -> bool:
        return all(
            rule.even[dim] % prod(mesh.size(i) for i, x in enumerate(spec.placements) if x.is_shard(position)) == 0
            for dims, spec in zip(arguments, specs, strict=True)
            for position, dim in enumerate(dims)
            if isinstance(dim, str) and dim in rule.even
        )

    return expand_to_full_mesh_op_strategy(
        mesh, call, choices, input_index=len(rule.results), is_valid_strategy_cb=splits_evenly
    )


def _placement(dims: Dims, split: str | int | None, otherwise: Placement) -> Placement:
    return Shard([*dims].index(split)) if split in [*dims] else otherwise


# Not through register_sharding, which cannot refuse uneven splits and leaves strings out of the key of its cache.
for _describe in (_gemm, _activate_backward, _attention, _attention_backward):
    _operator = OPERATIONS[_describe.__name__.removeprefix("_")].operators[-1]
    DTensor._op_dispatcher.sharding_propagator.register_op_strategy(
        _operator.overload, partial(_strategy, _operator, _describe), RuntimeSchemaInfo(static_argnum=0)
    )
