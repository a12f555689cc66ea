"""The command `models`."""

from pyg_st_ext.cli import output
from pyg_st_ext.models import list_models, model_class

DECLARATIONS = {
    "uses_graph": "needs a graph",
    "uses_calendar": "reads times",
    "uses_changing_graphs": "changing graphs",
    "inductive": "runs on new nodes",
}


def models(name: str | None, as_json: bool) -> None:
    rows = {
        model: {fact: getattr(model_class(model), fact) for fact in DECLARATIONS}
        | {"options": model_class(model).get_option_defaults()}
        for model in (list_models() if name is None else [name])
    }
    if as_json:
        output.print_json(rows)
    elif name is None:
        marks = ([model, *("yes" if row[fact] else "" for fact in DECLARATIONS)] for model, row in rows.items())
        output.print_table(None, ["model", *DECLARATIONS.values()], marks, "left")
    else:
        defaults = ((option, repr(default)) for option, default in rows[name]["options"].items())
        output.print_table(f"Options of {name}", ["option", "default"], defaults, "left")
