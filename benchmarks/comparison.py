"""One piece of work beside its peers, as a row."""

from functools import partial

from benchmarks.contenders import Builder, on_random_inputs
from benchmarks.graphs import stand_in_notes
from benchmarks.harness import PREFIXES, Budget, Result, Side, failures, measure, ratio
from benchmarks.runner import Row

ABSENT = Result(None, None, None, "")


def compare(
    ours: Builder,
    peers: dict[str, Builder],
    graph: str,
    shape: tuple[int, int, int, int],
    budget: Budget,
    width: int | None = None,
    recompute: bool = False,
) -> Row:
    """On inputs of `shape`. With `recompute`, ours also runs with recomputation, beside the leanest peer."""
    builders = {"ours": ours, **({"recompute": ours} if recompute else {}), **peers}
    sides = {
        name: Side(partial(on_random_inputs, build, graph, shape, width), name == "recompute")
        for name, build in builders.items()
    }
    return as_row(measure(sides, budget), stand_in_notes(graph, shape[2]))


def as_row(results: dict[str, Result], notes: list[str]) -> Row:
    """A ratio is the peer's time over ours. Training and inference each have their own fastest peer."""
    peers = {name: result for name, result in results.items() if name not in ("ours", "recompute")}

    def best(figure: str) -> tuple[str | None, Result]:
        finished = [(name, result) for name, result in peers.items() if getattr(result, figure) is not None]
        return min(finished, key=lambda peer: getattr(peer[1], figure), default=(None, ABSENT))

    row: Row = {}
    for prefix, kind in PREFIXES.items():
        ours, (name, fastest) = getattr(results["ours"], kind), best(kind)
        row |= {f"{prefix}seconds": ours, f"{prefix}peer": name}
        for label, ratio_label, peer in (
            ("peer", "ratio", fastest),
            ("PyG-T", "PyG-T ratio", peers.get("PyG-T", ABSENT)),
        ):
            theirs = getattr(peer, kind)
            row |= {f"{prefix}{label} seconds": theirs, f"{prefix}{ratio_label}": ratio(theirs, ours)}
    row |= {"GB": results["ours"].gigabytes, "peer GB": best("training")[1].gigabytes}
    row |= {"PyG-T GB": peers.get("PyG-T", ABSENT).gigabytes}
    if recomputed := results.get("recompute"):
        name, leanest = best("gigabytes")
        row |= {"recompute seconds": recomputed.training, "recompute GB": recomputed.gigabytes}
        row |= {"leanest peer": name, "leanest seconds": leanest.training, "leanest GB": leanest.gigabytes}
    return row | {"note": "; ".join(failures(results) + notes)}
