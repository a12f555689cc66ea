"""Which cells and models run through the compiler within `ops.use_compilation`."""

from collections.abc import Callable
from functools import partial

from torch import Tensor, nn

from pyg_st_ext.nn import memory
from pyg_st_ext.nn.modules import has_explainer, is_builtin, is_customized
from pyg_st_ext.ops.compilation import RegionCompiler, should_compile


def create_compiler(like: Tensor, is_recurrent: bool) -> RegionCompiler | None:
    """Return the compiler for one pass on the device of `like`, or None if the pass runs eagerly."""
    if not should_compile(like):
        return None
    recompute = bool(memory.recompute_setting.get())
    # A step that is recomputed must have no side effect.
    return RegionCompiler((recompute, memory.get_chunk_numel(like)), merge_gradients=is_recurrent and not recompute)


def bind_compiler[T](compiler: RegionCompiler | None, owner: nn.Module, function: Callable[..., T]) -> Callable[..., T]:
    """Return `function` of `owner`, compiled unless it would run a user's module, a hook or an explainer."""
    if compiler is None or not is_builtin(owner) or is_customized(owner) or has_explainer(owner):
        return function
    return partial(compiler.run, type(owner), function)
