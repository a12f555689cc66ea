"""Inspection and shallow copies of module trees."""

from typing import Any

from torch import nn
from torch.nn.modules import module as torch_module
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm
from torch_geometric.nn import MessagePassing

BUILTIN_PACKAGES = ("pyg_st_ext.", "torch.nn.", "torch_geometric.nn.aggr.")
REPARAMETRIZATIONS = (BasePruningMethod, SpectralNorm, WeightNorm)
HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
GLOBAL_HOOKS = [getattr(torch_module, f"_global{name}") for name in HOOKS]
STAGES = ("_propagate", "_message_and_aggregate", "_message", "_aggregate")
MESSAGE_HOOKS = tuple(stage + name for stage in STAGES for name in HOOKS[:2])
PROPAGATE_HOOKS = MESSAGE_HOOKS[:4]


def has_hooks(module: nn.Module) -> bool:
    """Whether calling `module` would run a hook."""
    hooks = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    return bool(hooks) or any(GLOBAL_HOOKS)


def has_pyg_hooks(conv: MessagePassing, names: tuple[str, ...] = MESSAGE_HOOKS) -> bool:
    return any(getattr(conv, name) for name in names)


def is_customized(module: nn.Module) -> bool:
    """Whether `module` or a submodule has a hook or another `flow`, so that its weights alone do not define it."""
    if isinstance(module, MessagePassing) and (has_pyg_hooks(module) or module.flow != "source_to_target"):
        return True
    return has_hooks(module) or any(child is not None and is_customized(child) for child in module._modules.values())


def has_explainer(module: nn.Module) -> bool:
    return any(getattr(child, "explain", False) for child in module.modules())


def is_builtin(module: nn.Module) -> bool:
    """Whether `module` and all of its submodules are ours or torch's."""
    return all(type(child).__module__.startswith(BUILTIN_PACKAGES) for child in module.modules())


def get_parameters(module: nn.Module, *names: str) -> list[Any]:
    """Read parameters of a module that is not called, after the hooks by which `prune` and its kin recompute them."""
    for hook in module._forward_pre_hooks.values():
        if isinstance(hook, REPARAMETRIZATIONS):
            hook(module, ())
    return [getattr(module, name) for name in names]


def replicate[M: nn.Module](module: M) -> M:
    """Copy a module tree without its tensors. Replacing a tensor or an attribute leaves the original unchanged."""
    replica = object.__new__(type(module))
    replica.__dict__.update(module.__dict__)
    children = {name: child if child is None else replicate(child) for name, child in module._modules.items()}
    replica.__dict__.update(_parameters=dict(module._parameters), _buffers=dict(module._buffers), _modules=children)
    return replica


def isolate[M: nn.Module](module: M) -> M:
    """Return a replica whose calls have no effect on `module`: it has its own buffers and caches, and no observers."""
    replica = replicate(module)
    for child in replica.modules():
        child._buffers.update({name: buffer.clone() for name, buffer in child.named_buffers(recurse=False)})
        hooks = {key: hook for key, hook in child._forward_pre_hooks.items() if isinstance(hook, REPARAMETRIZATIONS)}
        child.__dict__.update({name: {} for name in vars(child) if name.endswith("_hooks")}, _forward_pre_hooks=hooks)
        if isinstance(child, MessagePassing):
            child.__dict__.pop("propagate", None)
            child.__dict__.update({name: None for name in vars(child) if name.startswith("_cached_")})
            child.explain = False
    return replica
