"""Differentiable conversion of module parameters to the layout of the reference implementations."""

import torch

from tests.helpers import to_dense_matrix


def convert_diffusion_weight(conv):
    """The paper's two matrices of order 0 act only through their sum."""
    identity, reverse, forward = conv.weight.split([1, conv.K - 1, conv.K - 1])
    return torch.stack([torch.cat([0.25 * identity, reverse]), torch.cat([0.75 * identity, forward])])


def convert_gru_cell(cell):
    theta_r, theta_u = convert_diffusion_weight(cell.gates).chunk(2, dim=-1)
    b_r, b_u = cell.gates.bias.chunk(2)
    thetas = {"theta_r": theta_r, "theta_u": theta_u, "theta_c": convert_diffusion_weight(cell.candidate)}
    return {**thetas, "b_r": b_r, "b_u": b_u, "b_c": cell.candidate.bias}


def convert_dcrnn(model):
    stacks = {name: [convert_gru_cell(cell) for cell in getattr(model, name).cells] for name in ("encoder", "decoder")}
    return {**stacks, "W_p": model.projection.weight.T}


def convert_astgcn_block(block, support, dense_attention):
    common = {
        "theta": block.graph_conv.weight,
        "phi": block.time_conv.weight,
        "b": block.time_conv.bias,
        "Wr": block.residual.weight,
        "br": block.residual.bias,
        "norm_gain": block.norm.weight,
        "norm_bias": block.norm.bias,
    }
    if not hasattr(block, "spatial_attention"):
        return common
    spatial = dict(block.spatial_attention.named_parameters())
    if "b" in spatial:
        spatial["bs"] = to_dense_matrix(support, spatial["b"]).T
    if dense_attention:
        spatial["Vs"] = torch.diag(spatial["v"]) + spatial["U"] @ spatial["W"].T
    return {**common, "temporal": dict(block.temporal_attention.named_parameters()), "spatial": spatial}


def convert_astgcn(model, dense_attention=False):
    support, outputs = model.pair_pattern(model.graph), (model.horizon, model.out_channels)
    branches = [
        {
            "blocks": [convert_astgcn_block(block, support, dense_attention) for block in branch.blocks],
            "Wo": branch.head.weight.view(*outputs, -1, branch.blocks[0].graph_conv.out_channels),
            "bo": branch.head.bias.view(outputs),
        }
        for branch in model.branches
    ]
    return {"branches": branches, "fusion": None if model.fusion is None else model.fusion.unflatten(2, outputs)}


def convert_localized_modules(conv):
    layers = list(zip(conv.weights, conv.biases, strict=True))
    return [[{"W": W[index], "b": b[index]} for W, b in layers] for index in range(conv.num_windows or 1)]


def convert_localized_mask(mask):
    return None if mask is None else to_dense_matrix(mask.pattern, mask.weight * mask.scale)


def convert_stsgcn(model):
    return {
        "W_in": model.input_layer.weight.T,
        "b_in": model.input_layer.bias,
        "mask": convert_localized_mask(model.mask),
        "layers": [
            {
                "modules": convert_localized_modules(layer.conv),
                "T_emb": layer.temporal_embedding,
                "S_emb": layer.spatial_embedding,
            }
            for layer in model.layers
        ],
        "heads": [
            {"W1": head.hidden.weight.T, "b1": head.hidden.bias, "w2": head.output.weight.T, "b2": head.output.bias}
            for head in model.heads
        ],
    }


def convert_stgcn(model):
    def convert_temporal(layer):
        residual = None if layer.residual is None else layer.residual.T
        return {"Gamma": layer.weight.permute(2, 1, 0), "b": layer.bias, "R": residual}

    def convert_norm(module):
        return {"gamma": module.weight, "beta": module.bias}

    blocks = [
        {
            "temporal_1": convert_temporal(block.first),
            "temporal_2": convert_temporal(block.second),
            "norm": convert_norm(block.norm),
        }
        | {"theta": block.conv.weight, "b": block.conv.bias}
        for block in model.blocks
    ]
    first, second, hidden, _, output = model.head
    head = {
        "temporal": convert_temporal(first),
        "norm": convert_norm(second),
        "W_1": hidden.weight.T,
        "b_1": hidden.bias,
    }
    return {"blocks": blocks, "head": {**head, "w_2": output.weight.T, "b_2": model.output_bias}}
