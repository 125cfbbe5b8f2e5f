"""Applies an operator's `Batch` labels to the axes of one equation's arguments and results."""

from __future__ import annotations

from collections.abc import Sequence

from acl_jax.core.call import Shaped
from acl_jax.core.invocation import Invocation

Labels = tuple[str | None, ...]


def argument_labels(invocation: Invocation, count: int) -> list[str]:
    """The label of each of the primitive's `count` arguments."""
    batch = invocation.batch
    labels = [batch.results[0]] * count  # the parent of `out` goes with the result
    for slot, label in zip(invocation.slots, batch.operands, strict=False):
        if isinstance(slot, int):
            labels[slot] = label
    return labels


def axis_labels(
    invocation: Invocation, args: Sequence[Shaped], results: Sequence[Shaped]
) -> tuple[list[Labels], list[Labels]]:
    """A label for each axis of the arguments and results that may be split, and None elsewhere."""
    batch = invocation.batch
    cutouts = [cutout.rank for cutout in (invocation.view, invocation.out) if cutout]
    whole = max([batch.rank(invocation.options), *cutouts])
    view_cuts_first_axis = any(rank > batch.rank(invocation.options) for rank in cutouts)
    viewed = batch.operands[0].lower() if view_cuts_first_axis else None

    def label_axes(array: Shaped, label: str, vmap_axes: Sequence[bool]) -> Labels:
        names: list[str | None] = [f"vmap{i}" for i, mapped in enumerate(vmap_axes) if mapped]
        rank = len(array.shape) - len(names)
        if label == "*":
            sizes = array.shape[len(names) :][: max(0, rank - whole)]
            names += [
                None if batch.broadcasts and size == 1 else f"batch{axis}"
                for axis, size in enumerate(sizes)
            ]
        elif label and label.lower() != viewed:
            names.append(label)
        return (*names, *[None] * (len(array.shape) - len(names)))

    vmap_axes = invocation.vmap_axes
    inputs = [
        label_axes(arg, label, [has_axis[i] for has_axis in vmap_axes])
        for i, (arg, label) in enumerate(
            zip(args, argument_labels(invocation, len(args)), strict=True)
        )
    ]
    outputs = [
        label_axes(result, label, [True] * len(vmap_axes))
        for result, label in zip(results, batch.results, strict=True)
    ]
    return inputs, outputs
