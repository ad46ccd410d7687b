"""The guarded ops and their preconditions. Every bound comes from the call's own arguments."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from stepwatch.probe.guards.conditions import Condition, EnoughSource, Indices, Interval, PositiveRows

Place = int | tuple[int, int]
"""A position among the arguments, or within an argument that is a list."""
Conditions = Callable[[Sequence[Any]], Iterator[tuple[Place, Condition]]]


def _class_targets(scores: int, ignore: int | None) -> Conditions:
    def conditions(args: Sequence[Any]) -> Iterator[tuple[Place, Condition]]:
        given = args[scores]
        classes, ignored = given.size(min(1, given.dim() - 1)), None if ignore is None else int(args[ignore])
        yield scores + 1, Indices(args[scores + 1], "target", classes, "classes", ignore=ignored, indexed=given)

    return conditions


def _along_dimension(*, negatives_wrap: bool = False) -> Conditions:
    def conditions(args: Sequence[Any]) -> Iterator[tuple[Place, Condition]]:
        size = args[0].size(args[1]) if args[0].dim() else 1
        yield 2, Indices(args[2], "index", size, f"entries along dimension {args[1]}", negatives_wrap, indexed=args[0])

    return conditions


def _table(*, negatives_wrap: bool = False) -> Conditions:
    def conditions(args: Sequence[Any]) -> Iterator[tuple[Place, Condition]]:
        yield 1, Indices(args[1], "index", args[0].size(0), "rows", negatives_wrap, indexed=args[0])

    return conditions


def _table_backward(rows: int) -> Conditions:
    def conditions(args: Sequence[Any]) -> Iterator[tuple[Place, Condition]]:
        yield 1, Indices(args[1], "index", int(args[rows]))

    return conditions


def _sample_weights_backward(args: Sequence[Any]) -> Iterator[tuple[Place, Condition]]:
    yield 2, Indices(args[2], "index", args[1].size(0))


def _subscripts(args: Sequence[Any]) -> Iterator[tuple[Place, Condition]]:
    dimension = 0
    for position, index in enumerate(args[1]):
        is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
        if index is not None and not is_mask and dimension < args[0].dim():
            unit = f"entries along dimension {dimension}"
            yield (1, position), Indices(index, "index", args[0].size(dimension), unit, True, indexed=args[0])
        dimension += index.dim() if is_mask else 1


def _flat(args: Sequence[Any]) -> Iterator[tuple[Place, Condition]]:
    yield 1, Indices(args[1], "index", args[0].numel(), "elements", negatives_wrap=True, indexed=args[0])


def _one_hot(args: Sequence[Any]) -> Iterator[tuple[Place, Condition]]:
    classes = args[1] if len(args) > 1 else -1
    yield 0, Indices(args[0], "label", 2**62 if classes == -1 else classes, "classes")


def _binary_cross_entropy(args: Sequence[Any]) -> Iterator[tuple[Place, Condition]]:
    yield 0, Interval(args[0], "input")
    yield 1, Interval(args[1], "target")


def _probability(position: int, high: float = 1.0) -> Conditions:
    def conditions(args: Sequence[Any]) -> Iterator[tuple[Place, Condition]]:
        yield position, Interval(args[position], "probability" if high == 1 else "rate", high)

    return conditions


def _multinomial(args: Sequence[Any]) -> Iterator[tuple[Place, Condition]]:
    yield 0, Interval(args[0], "probability", math.inf, finite=True)
    yield 0, PositiveRows(args[0], "probability")


def _ctc(scores: int) -> Conditions:
    def conditions(args: Sequence[Any]) -> Iterator[tuple[Place, Condition]]:
        targets, lengths, considered = args[scores + 1], args[scores + 3], None
        if targets.dim() == 2:
            # Padding after a sample's own labels may hold anything.
            lengths = torch.as_tensor(lengths).to(targets.device, non_blocking=not targets.is_cpu)
            considered = torch.arange(targets.size(1), device=targets.device) < lengths[:, None]
        classes = args[scores].size(-1)
        yield scores + 1, Indices(targets, "target", classes, "classes", considered=considered, indexed=args[scores])

    return conditions


def _multilabel(scores: int) -> Conditions:
    def conditions(args: Sequence[Any]) -> Iterator[tuple[Place, Condition]]:
        targets, classes = args[scores + 1], args[scores].size(-1) if args[scores].dim() else 1
        yield scores + 1, Indices(targets, "target", classes, "classes", considered=targets >= 0, indexed=args[scores])

    return conditions


def _unpool(args: Sequence[Any]) -> Iterator[tuple[Place, Condition]]:
    yield 1, Indices(args[1], "index", math.prod(args[2]), "elements in an output plane")


def _masked_scatter(args: Sequence[Any]) -> Iterator[tuple[Place, Condition]]:
    yield 1, EnoughSource(args[1].expand_as(args[0]), "mask", args[2].numel())


def _masked_scatter_backward(args: Sequence[Any]) -> Iterator[tuple[Place, Condition]]:
    yield 1, EnoughSource(args[1].expand_as(args[0]), "mask", math.prod(args[2]))


def _each(names: str, conditions: Conditions) -> dict[str, Conditions]:
    return dict.fromkeys(names.split(), conditions)


FORWARD: dict[str, Conditions] = {
    **_each("nll_loss_forward nll_loss2d_forward", _class_targets(0, ignore=4)),
    **_each("multi_margin_loss", _class_targets(0, ignore=None)),
    **_each("multilabel_margin_loss_forward", _multilabel(0)),
    **_each("_ctc_loss _ctc_loss.Tensor _cudnn_ctc_loss _cudnn_ctc_loss.Tensor", _ctc(0)),
    **_each("embedding _embedding_bag _embedding_bag_forward_only", _table()),
    **_each("embedding_renorm_", _table(negatives_wrap=True)),
    **_each(
        "gather index_select index_add index_add_ index_copy index_copy_ index_reduce index_reduce_"
        " scatter.src scatter.value scatter.reduce scatter.value_reduce scatter_add scatter_reduce.two"
        " scatter_.src scatter_.value scatter_.reduce scatter_.value_reduce scatter_add_ scatter_reduce_.two"
        " gather.out index_select.out index_add.out index_copy.out index_reduce.out"
        " scatter.src_out scatter.value_out scatter.reduce_out scatter.value_reduce_out scatter_add.out"
        " scatter_reduce.two_out",
        _along_dimension(),
    ),
    **_each(
        "index_fill.int_Scalar index_fill.int_Tensor index_fill_.int_Scalar index_fill_.int_Tensor",
        _along_dimension(negatives_wrap=True),
    ),
    **_each("index.Tensor index_put index_put_ _index_put_impl_", _subscripts),
    **_each("take take.out put put_", _flat),
    **_each("one_hot", _one_hot),
    **_each("max_unpool2d max_unpool3d", _unpool),
    **_each("masked_scatter masked_scatter_", _masked_scatter),
    **_each("binary_cross_entropy", _binary_cross_entropy),
    **_each("bernoulli bernoulli.out", _probability(0)),
    **_each("bernoulli_.Tensor", _probability(1)),
    **_each("poisson", _probability(0, math.inf)),
    **_each("multinomial multinomial.out", _multinomial),
}

# Autograd saved the original index, so backward meets it again. Most backward formulas are made of the ops above.
BACKWARD: dict[str, Conditions] = {
    **_each("nll_loss_backward nll_loss2d_backward", _class_targets(1, ignore=5)),
    **_each("multi_margin_loss_backward", _class_targets(1, ignore=None)),
    **_each("multilabel_margin_loss_backward", _multilabel(1)),
    **_each("_ctc_loss_backward _ctc_loss_backward.Tensor", _ctc(1)),
    **_each("embedding_dense_backward", _table_backward(rows=2)),
    **_each("_embedding_bag_backward", _table_backward(rows=6)),
    **_each("_embedding_bag_dense_backward", _table_backward(rows=5)),
    **_each("_embedding_bag_per_sample_weights_backward", _sample_weights_backward),
    **_each("masked_scatter_backward", _masked_scatter_backward),
}

UNCHECKED_ON_THE_HOST = frozenset({"_ctc_loss", "_ctc_loss.Tensor"})
"""These corrupt memory on the CPU too, where every other op here raises."""

LOOKUPS = frozenset({"embedding", "_embedding_bag", "_embedding_bag_forward_only"})

CLASS_LOSSES = frozenset({"nll_loss_forward", "nll_loss2d_forward"})

ELEMENTWISE_LOSSES = {
    "mse_loss": 2,
    "smooth_l1_loss": 2,
    "huber_loss": 2,
    "binary_cross_entropy": 3,
    "binary_cross_entropy_with_logits": 4,
}
"""The position of each one's reduction. Torch's function and its op have the same name."""
