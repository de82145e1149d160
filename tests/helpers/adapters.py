"""Merges an exported adapter with peft, as an independent reference."""

import copy

from xdapo.model.lora import adapted_layers


def merged_by_peft(model):
    model = copy.deepcopy(model)
    for name, layer in adapted_layers(model).items():
        layer.merge()
        model.set_submodule(name, layer.base_layer)
    return model
