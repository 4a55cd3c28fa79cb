"""Initialising a model from a parent's weights, also if locations were added or removed."""

from collections.abc import Sequence

import torch
from torch import nn

from stforecast.models.base import Forecaster

BATCH_NORM_TYPES = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


def warm_start(
    model: Forecaster, ids: Sequence[str], parent: Forecaster, parent_ids: Sequence[str]
) -> None:
    """Copy the parameters and BatchNorm statistics of `parent` into `model`.

    Per-location parameters are matched by id, and a new location keeps its initial values.
    Scalers and averages are not copied: they were fitted on the new data.

    Args:
        model: With fitted buffers.
        ids: Its location ids.
        parent: A model for which `has_compatible_parameter_shapes` holds.
        parent_ids: Its location ids.
    """
    parent_index = {id_: index for index, id_ in enumerate(parent_ids)}
    indices = torch.tensor([index for index, id_ in enumerate(ids) if id_ in parent_index])
    parent_indices = torch.tensor([parent_index[id_] for id_ in ids if id_ in parent_index])
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            source, axis = parent.get_parameter(name), _get_location_axis(model, name)
            if axis is None:
                parameter.copy_(source)
            else:
                parameter.index_copy_(axis, indices, source.index_select(axis, parent_indices))
    for name, layer in model.named_modules():
        if isinstance(layer, BATCH_NORM_TYPES):
            layer.load_state_dict(parent.get_submodule(name).state_dict())
    model.copy_parent_buffers(parent, indices, parent_indices)


def has_compatible_parameter_shapes(model: Forecaster, parent: Forecaster) -> bool:
    """Return whether both have parameters, of equal shapes except along location axes."""

    def get_shapes(module: Forecaster) -> dict[str, list[int]]:
        return {
            name: [n for axis, n in enumerate(p.shape) if axis != _get_location_axis(model, name)]
            for name, p in module.named_parameters()
        }

    return get_shapes(model) == get_shapes(parent) != {}


def _get_location_axis(model: Forecaster, parameter_name: str) -> int | None:
    return model.location_axes.get(parameter_name.rpartition(".")[2])
