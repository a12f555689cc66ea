"""The models by name."""

from collections.abc import Iterable, Iterator

from pyg_st_ext._validation import format_suggestion
from pyg_st_ext.models.agcrn import AGCRN
from pyg_st_ext.models.astgcn import ASTGCN, MSTGCN
from pyg_st_ext.models.base import ForecastModel
from pyg_st_ext.models.baselines import STID, DailyAverage, LastValue
from pyg_st_ext.models.ccrnn import CCRNN
from pyg_st_ext.models.dcrnn import DCRNN
from pyg_st_ext.models.dgcn import DGCN
from pyg_st_ext.models.dygrae import DyGrAE
from pyg_st_ext.models.evolvegcn import EvolveGCNH, EvolveGCNO
from pyg_st_ext.models.gclstm import GCLSTM
from pyg_st_ext.models.gcrn import GCRN, GConvGRU, GConvLSTM
from pyg_st_ext.models.pdformer import PDFormer
from pyg_st_ext.models.staeformer import STAEformer
from pyg_st_ext.models.stgcn import STGCN
from pyg_st_ext.models.stsgcn import STSGCN
from pyg_st_ext.models.tgcn import A3TGCN, TGCN

MODELS: dict[str, type[ForecastModel]] = {
    "dcrnn": DCRNN,
    "astgcn": ASTGCN,
    "mstgcn": MSTGCN,
    "stsgcn": STSGCN,
    "dgcn": DGCN,
    "ccrnn": CCRNN,
    "stgcn": STGCN,
    "agcrn": AGCRN,
    "staeformer": STAEformer,
    "pdformer": PDFormer,
    "tgcn": TGCN,
    "a3tgcn": A3TGCN,
    "gconvgru": GConvGRU,
    "gconvlstm": GConvLSTM,
    "gcrn": GCRN,
    "gclstm": GCLSTM,
    "dygrae": DyGrAE,
    "evolvegcno": EvolveGCNO,
    "evolvegcnh": EvolveGCNH,
    "last": LastValue,
    "average": DailyAverage,
    "stid": STID,
}

type ModelName = str | type[ForecastModel]


def register_model(name: str, model: type[ForecastModel]) -> None:
    """Make a model of your own known by name. A program that loads a saved one must register it too.

    Args:
        name: It must be free, or belong to an earlier definition of the same class.
        model: A subclass of :class:`ForecastModel`.
    """
    _check_model_class(model)
    # Rerunning a notebook cell creates a new class of the same name.
    if repr(MODELS.get(name, model)) != repr(model):
        raise ValueError(f"The name {name!r} is taken by {MODELS[name].__name__}. Choose another.")
    MODELS[name] = model


def list_models() -> list[str]:
    """The names that `build_model`, `SnapshotModel` and `Forecaster` take."""
    return list(MODELS)


def model_class(name: ModelName, options: Iterable[str] = ()) -> type[ForecastModel]:
    """Return the class of a model, after checking that it has the given options."""
    if isinstance(name, str) and name not in MODELS:
        raise ValueError(
            f"There is no model {name!r}. {_format_choices(name, list_models())} Or add it with register_model."
        )
    model = MODELS[name] if isinstance(name, str) else name
    _check_model_class(model)
    known = model.get_option_names()
    for option in options:
        if option not in known:
            raise ValueError(f"{get_model_name(name)} has no option {option!r}. {_format_choices(option, known)}")
    return model


def get_model_name(name: ModelName, qualified: bool = False) -> str:
    """Return a model's registered name, or else its class name, with its module if `qualified`."""
    if isinstance(name, str):
        return name
    class_name = f"{name.__module__}:{name.__qualname__}" if qualified else name.__name__
    return next((key for key, model in MODELS.items() if model is name), class_name)


def find_model(qualified_name: str) -> ModelName:
    """Invert :func:`get_model_name` among the classes that are already defined. No module is imported."""
    if qualified_name in MODELS or ":" not in qualified_name:
        return qualified_name
    module, _, name = qualified_name.partition(":")
    candidates = {
        model.__module__: model  # The latest definition wins.
        for model in _iterate_subclasses(ForecastModel)
        if model.__qualname__ == name and (model.__module__ == module or not model.__module__.startswith("pyg_st_ext."))
    }
    # A class that was defined in a script has another module name when that script is imported.
    if module not in candidates and len(candidates) != 1:
        raise ValueError(f"The model is of the class {name} from {module}. Import or define it before loading.")
    return candidates.get(module) or candidates.popitem()[1]


def _iterate_subclasses(base: type[ForecastModel]) -> Iterator[type[ForecastModel]]:
    for subclass in base.__subclasses__():
        yield subclass
        yield from _iterate_subclasses(subclass)


def _check_model_class(model: object) -> None:
    if isinstance(model, ForecastModel):
        raise TypeError(f"Expected a subclass of ForecastModel, got an instance of {type(model).__name__}.")
    if not (isinstance(model, type) and issubclass(model, ForecastModel)):
        raise TypeError(f"Expected a subclass of ForecastModel, got {model!r}.")


def _format_choices(name: str, known: list[str]) -> str:
    return f"{format_suggestion(name, known)}Choose from: {', '.join(known)}." if known else "It has none."
