"""The benchmarks' bookkeeping, and the peers' code. Nothing here depends on how long anything takes."""

import signal
from functools import partial
from typing import NamedTuple

import pytest
import torch
from torch import nn

from benchmarks import accuracy, harness, page, processes, tables
from benchmarks.accuracy_cases import BASELINES, STEPS
from benchmarks.comparison import as_row
from benchmarks.contenders import WORKS, on_random_inputs
from benchmarks.graphs import HUB_NEIGHBOURS, hub_graph
from benchmarks.harness import Result
from benchmarks.runner import case_parser, run
from benchmarks.seq2seq import Seq2Seq


class Case(NamedTuple):
    work: str
    nodes: int


CASES = [Case("b, c", 207), Case("b, c", 20), Case("a", 20)]


def run_cases(out, measure, *options):
    run(CASES, measure, case_parser("", CASES).parse_args([*options, "--out", str(out)]))
    return out.read_text().splitlines()


def test_a_partial_run_replaces_its_own_rows_and_keeps_the_order(tmp_path):
    out = tmp_path / "out.csv"
    run_cases(out, lambda _: {"seconds": 0.000012345678}, "--work", "a")
    run_cases(out, lambda _: {"seconds": 2.0}, "--work", "b, c")
    lines = run_cases(out, lambda _: {"note": "out of memory"}, "--work", "b, c", "--nodes", "20")
    assert lines == ["work,nodes,seconds,note", '"b, c",207,2,', '"b, c",20,,out of memory', "a,20,0.00001235,"]


def test_rows_and_columns_of_an_older_suite_go(tmp_path):
    out = tmp_path / "out.csv"
    out.write_text("work,nodes,old\ngone,20,1\na,20,2\n")
    assert run_cases(out, lambda _: {"new": 3}, "--work", "a") == ["work,nodes,new", "a,20,3"]


def test_finished_cases_outlast_an_interruption(tmp_path):
    with pytest.raises(ZeroDivisionError):
        run_cases(tmp_path / "out.csv", lambda case: {"seconds": 187 / (case.nodes - 20)})
    assert (tmp_path / "out.csv").read_text() == 'work,nodes,seconds\n"b, c",207,1\n'


def test_training_inference_and_memory_each_have_their_own_best_peer():
    results = {
        "ours": Result(1, 0.5, 1, ""),
        "recompute": Result(1.5, None, 0.25, ""),
        "tsl": Result(2, 3, 4, ""),
        "PyG-T": Result(8, 2, 3, ""),
        "dense": Result(None, None, None, "out of memory"),
    }
    expected = {"peer": "tsl", "ratio": 2, "peer GB": 4, "inference peer": "PyG-T", "inference ratio": 4}
    expected |= {"PyG-T ratio": 8, "leanest peer": "PyG-T", "leanest seconds": 8, "note": "dense: out of memory"}
    assert expected.items() <= as_row(results, []).items()


class Scripted:
    """A worker that answers with given seconds."""

    failure = ""

    def __init__(self, *seconds):
        self.seconds = list(seconds)

    def call(self, _):
        return self.seconds.pop(0)


def test_a_slow_side_is_timed_once_and_a_slow_warm_up_does_not_count():
    quick, slow, found = Scripted(9, 1, 3, 2, 3, 1, 1, 2), Scripted(9, 5, 2), set()
    assert harness.take_turns([quick, slow], "train", 3, found) == {quick: 2, slow: 5}
    assert harness.take_turns([quick, slow], "infer", 1, found) == {quick: 1, slow: 2}
    assert quick.seconds == slow.seconds == []


@pytest.mark.parametrize(
    ("measure", "note"),
    [(partial(signal.raise_signal, signal.SIGKILL), "out of memory"), (partial(int, "x"), "failed: ValueError")],
)
def test_a_process_that_dies_leaves_a_note(measure, note):
    assert note in processes.in_fresh_process(measure, "spawn")["note"]


RESULTS = {
    "speed": """work,graph,nodes,seconds,peer,ratio,PyG-T ratio,inference seconds,inference peer,inference ratio,\
inference PyG-T ratio,GB,peer GB,note
A,chickenpox,20,0.001,tsl,100,100,0.0005,tsl,100,100,0.01,0.02,
A,los_loop,207,0.12345,tsl,2,4,0.05,PyG-T,3,3,0.2,0.8,
A,pems_11160,207,0.2,tsl,8,16,0.07,tsl,27,27,0.3,0.9,
B,los_loop,207,1.5,,,,0.5,,,,1,,dense: out of memory
""",
    "dropin": "layer,nodes,ms,ratio,inference ms,inference ratio,note\nC,20,1,1,1,2,\nD,20,1,9,1,8,\n",
    "scale": """model,nodes,mode,step,recomputed,seconds,GB,whole GB,note
a,10000,default,training,False,1,1,1.5,
a,10000,recompute,training,True,2,0.25,0.75,
a,100000,default,training,True,22,2,2.5,
a,1000000,default,training,,,,,out of memory
""",
}


@pytest.fixture
def results(tmp_path):
    for name, text in RESULTS.items():
        (tmp_path / f"{name}.csv").write_text(text)
    return tmp_path


def test_a_model_is_one_row_with_a_column_per_size(results):
    table, notes = tables.speed(results)
    assert table.splitlines() == [
        "| Work | Training, 20 | Training, 207 | Inference, 20 | Inference, 207 | Fastest peers |",
        "|---|--:|--:|--:|--:|--:|",
        "| A | 0.001 (100.0×) | 0.123 (2.0×) | 0.0005 (100.0×) | 0.05 (3.0×) | tsl, PyG-T |",
        "| A, directed |  | 0.2 (8.0×) |  | 0.07 (27.0×) | tsl |",
        "| B |  | 1.5 |  | 0.5 |  |",
    ]
    assert "out of memory: B, 207 nodes" in notes


def test_geometric_means_leave_out_tiny_graphs_and_cases_without_a_peer(results):
    assert tables.summary(results)[0].splitlines()[2:] == [
        "| Models, against the fastest peer | 2 | 4.0× | 2.0× (A) | 9.0× | 3.0× (A) |",
        "| Models, against PyG-T | 2 | 8.0× | 4.0× (A) | 9.0× | 3.0× (A) |",
        "| Drop-in layers, 20 nodes | 2 | 3.0× | 1.0× (C) | 4.0× | 2.0× (C) |",
    ]


def test_growth_is_compared_in_the_same_mode(results):
    assert tables.scale(results)[0].endswith("| a | 1 s, 1.5 GB | 22 s, 2.5 GB (recomputing) | failed | 11.0× | 8.0× |")


def test_the_page_changes_only_between_its_markers(results):
    path, text = results / "page.md", "Before.\n<!-- table: summary -->{}<!-- end -->\nAfter.\n<!-- end -->\n"
    path.write_text(text.format("\nstale\n"))
    page.update(path, results)
    assert path.read_text("utf-8") == text.format(f"\n\n{tables.summary(results)[0]}\n\n")
    page.plot(results, results)
    assert (results / "scaling.png").read_bytes().startswith(b"\x89PNG")


def test_the_decoder_starts_from_the_encoders_states_and_reads_its_own_forecasts():
    class Adding(nn.Module):
        def forward(self, x, h, weight):
            return h + weight * x

    model = Seq2Seq(lambda *_: Adding(), 1, 1)
    nn.init.ones_(model.projection.weight)
    # The encoder leaves the states (3, 4); the decoder makes them (3, 7), (10, 17) and (27, 44).
    assert model(torch.tensor([1.0, 2.0]).view(1, 2, 1, 1), weight=1).flatten()[:3].tolist() == [7, 17, 44]


@pytest.mark.parametrize("name", ["DCRNN", "STSGCN, no mask", "CCRNN", "STGCN", "GCRN"])
def test_a_dense_peer_takes_the_tasks_sizes_and_has_as_many_parameters_as_ours(name):
    sizes = []
    for build in WORKS[name].ours, WORKS[name].peers["dense"]:
        module, forward = on_random_inputs(build, "generated", (2, 13, 12, 3), width=5)
        sizes.append((sum(parameter.numel() for parameter in module.parameters()), forward().shape))
    assert sizes[0] == sizes[1]


def test_the_hub_is_joined_both_ways():
    edge_index, edge_weight = hub_graph(200)
    assert (edge_index == 199).sum(dim=1).tolist() == [HUB_NEIGHBOURS] * 2
    assert edge_index.unique(dim=1).size(1) == len(edge_weight)


def test_accuracy_rows_run_again_only_for_other_steps_or_another_torch_or_on_request(tmp_path, monkeypatch):
    out, ran = tmp_path / "accuracy.csv", []
    rows = [("last", 0, accuracy.TORCH), ("linear", 0, "1.0"), ("stid", 1, accuracy.TORCH)]
    lines = (f"nyc_bike,{model},default,0,{steps},{version}\n" for model, steps, version in rows)
    out.write_text("data,model,form,seed,steps,torch\n" + "".join(lines))
    monkeypatch.setattr(accuracy, "score", lambda case, checkpoint: ran.append(case.model) or {"steps": STEPS[case]})
    monkeypatch.setattr(accuracy, "in_fresh_process", lambda measure: measure())
    for extra in ([], [], ["--redo", "--model", "last"]):
        options = ["--out", str(out), "--jobs", "1", "--data", "nyc_bike", "--model", *BASELINES, "stid"]
        monkeypatch.setattr("sys.argv", ["accuracy", *options, *extra])
        accuracy.main()
    assert ran == ["average", "linear", "stid", "last"]
