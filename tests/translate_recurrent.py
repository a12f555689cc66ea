"""Differentiable conversion of the recurrent models' parameters to the layout of the reference implementations."""

import torch

from pyg_st_ext import models
from tests.translate import convert_dcrnn


def split_by_gate(gates, **parameters):
    """Split each parameter's last axis by gate, with the keys `<parameter>_<gate>`."""
    split = {name: tensor.chunk(len(gates), dim=-1) for name, tensor in parameters.items()}
    return {f"{name}_{gate}": chunks[index] for name, chunks in split.items() for index, gate in enumerate(gates)}


def convert_head(model):
    return {"W_o": model.head.weight.T, "b_o": model.head.bias}


def convert_peepholes(cell):
    return dict(zip(("w_i", "w_f", "w_o"), cell.peepholes, strict=True))


def convert_tgcn_gates(conv, gates):
    if not hasattr(conv, "conv_weight"):
        return split_by_gate(gates, theta=conv.weight[0], b=conv.bias)
    convolutions = {"W": torch.cat([*conv.conv_weight], 1), "b_conv": torch.cat([*conv.conv_bias], 1)}
    return split_by_gate(gates, theta=conv.weight, b=conv.bias, **convolutions)


def convert_chebyshev_gates(conv, gates):
    return split_by_gate(gates, theta_x=conv.weight[:, :3], theta_h=conv.weight[:, 3:], b=conv.bias)


def convert_stacked_gcrn(cell):
    gates, channels = cell.gates, cell.hidden_channels
    parameters = split_by_gate(
        "ifco", W=gates.weight[:channels], U=gates.weight[channels:], b=gates.bias
    ) | convert_peepholes(cell)
    return parameters | {"theta": gates.conv_weight.view(3, 3, channels), "b": gates.conv_bias.flatten()}


def convert_gclstm_gates(gates, input_weight):
    return split_by_gate("ifco", W=input_weight, theta_h=gates.conv.weight, b=gates.conv.bias)


def convert_lstm_cell(cell):
    W, U = cell.gates.weight.split([cell.in_channels, cell.hidden_channels])
    return split_by_gate("ifco", W=W, U=U, b=cell.gates.bias)


def convert_gated_conv(conv):
    rnn = conv.rnn
    parameters = split_by_gate("rzn", W=rnn.weight_ih.T, U=rnn.weight_hh.T, b=rnn.bias_ih)
    b_r, b_z, b_hn = rnn.bias_hh.chunk(3)
    return parameters | {
        "theta": conv.weight,
        "b_r": parameters["b_r"] + b_r,
        "b_z": parameters["b_z"] + b_z,
        "b_hn": b_hn,
    }


def convert_evolving_layers(encoder):
    return [
        {"Q_0": layer.initial, "p": layer.p}
        | {f"{name}_{gate}": getattr(layer, name)[index] for name in "AUB" for index, gate in enumerate("zrh")}
        for layer in encoder.layers
    ]


def convert_recurrent_model(model):
    if isinstance(model, models.DCRNN):
        return convert_dcrnn(model)
    if isinstance(model, models.EvolveGCNO):
        first, _, second = model.head
        layers = convert_evolving_layers(model.encoder)
        return {"layers": layers, "W_1": first.weight.T, "b_1": first.bias, "W_o": second.weight.T, "b_o": second.bias}
    return convert_head(model) | _convert_encoder(model, model.encoder.cells)


def _convert_encoder(model, cells):
    cell = cells[0]
    match model:
        case models.GCLSTM():
            return {"cell": [convert_gclstm_gates(cell.gates, cell.gates.input_weight) for cell in cells]}
        case models.DyGrAE():
            return {"conv": convert_gated_conv(model.conv), "cell": list(map(convert_lstm_cell, cells))}
        case models.GCRN():
            return {"cell": convert_stacked_gcrn(cell)}
        case models.GConvLSTM():
            return {"cell": convert_chebyshev_gates(cell.gates, "ifco") | convert_peepholes(cell)}
        case models.GConvGRU():
            return {"cell": convert_chebyshev_gates(cell.gates, "rz") | convert_chebyshev_gates(cell.candidate, "h")}
    parameters = {"cell": convert_tgcn_gates(cell.gates, "ru") | convert_tgcn_gates(cell.candidate, "c")}
    if isinstance(model, models.A3TGCN):
        parameters |= {"W_1": model.score_hidden.weight.T, "w_2": model.score.weight.T, "b_1": torch.randn(16)}
    return parameters
