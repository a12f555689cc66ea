import functools
import hashlib
import http.server
import threading
from pathlib import Path

import numpy as np
import pytest

from pyg_st_ext.data import datasets, downloads, load_dataset, los_loop, simulate_traffic

FILES = {"los_speed.csv": b"7,9\n1.5,2\n3,4\n5,6\n", "los_adj.csv": b"1,0.5\n0,1\n"}


class Handler(http.server.SimpleHTTPRequestHandler):
    def translate_path(self, path):
        return super().translate_path(path.rpartition("/")[2])

    def copyfile(self, source, destination):
        """Hangs up half way through a file, if another beside it says so."""
        content = source.read()
        destination.write(content[: len(content) // 2] if Path(f"{source.name}.cut").exists() else content)


@pytest.fixture
def served(tmp_path, monkeypatch):
    """A small stand-in for the data sets, on a local server."""
    folder = tmp_path / "server"
    folder.mkdir()
    for name, content in FILES.items():
        (folder / name).write_bytes(content)
    with http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("PYG_ST_DATA", str(tmp_path / "data"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(downloads, "HOST", f"http://127.0.0.1:{server.server_port}/")
        monkeypatch.setattr(datasets, "CHECKSUMS", {k: hashlib.sha256(v).hexdigest() for k, v in FILES.items()})
        yield folder
        server.shutdown()


@pytest.mark.parametrize("fault", ["cut off", "wrong checksum"])
def test_a_bad_download_leaves_nothing_and_the_next_one_works(served, fault):
    (served / ("los_adj.csv.cut" if fault == "cut off" else "los_adj.csv")).write_text("1,1\n1,1\n")
    with pytest.raises((OSError, ValueError), match="Could not download" if fault == "cut off" else "wrong checksum"):
        los_loop()
    assert [path.name for path in (downloads.data_folder() / "los_loop").iterdir()] == ["los_speed.csv"]
    (served / "los_adj.csv.cut").unlink(missing_ok=True)
    (served / "los_adj.csv").write_bytes(FILES["los_adj.csv"])
    assert los_loop().edge_weight.tolist() == [1, 0.5, 1]


@pytest.mark.parametrize(("name", "ids"), [("PEMS03", ["71", "52", "63"]), ("PEMS08", None)])
def test_a_pems_set_is_its_flow_on_undirected_roads(served, name, ids, monkeypatch, capsys):
    values, nodes = np.arange(36.0).reshape(4, 3, 3), ids or range(3)
    np.savez(served / f"{name}.npz", data=values)
    (served / f"{name}.csv").write_bytes(f"from,to,cost\r\r\n{nodes[2]},{nodes[0]},900.5\r\r\n".encode())
    (served / f"{name}.txt").write_text("\n".join(map(str, nodes)))
    content = (served / f"{name}.npz").read_bytes()
    datasets.CHECKSUMS[f"{name}.npz"] = hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    data = load_dataset(name)
    assert "100%" in capsys.readouterr().err
    assert (data.values[..., 0].tolist(), data.node_ids, data.steps_per_day) == (values[..., 0].tolist(), ids, 288)
    assert (data.edge_index.tolist(), data.edge_weight.tolist()) == ([[0, 2], [2, 0]], [1, 1])


def test_a_data_set_is_downloaded_once(served):
    assert los_loop().to_frame()["7"].tolist() == [1.5, 3, 5]
    (served / "los_speed.csv").unlink()
    assert los_loop().edge_index.tolist() == [[0, 0, 1], [0, 1, 1]]


def test_a_failed_download_says_which_file_to_put_where(served):
    (served / "los_adj.csv").unlink()
    with pytest.raises(OSError, match=r"Save that file as .*los_loop.los_adj.csv"):
        los_loop()


def test_an_edited_file_is_refused_and_kept(served):
    los_loop()
    path = downloads.data_folder() / "los_loop" / "los_adj.csv"
    path.write_text("edited")
    with pytest.raises(ValueError, match="not the published file"):
        los_loop()
    assert path.read_text() == "edited"


def test_los_loop(real_data):
    real_data("los_loop")
    data = los_loop()
    assert (data.values.shape, data.graph.num_edges, data.steps_per_day) == ((2016, 207, 1), 2833, 288)


def test_the_simulation_has_a_daily_cycle_gaps_and_jams_that_spread_upstream():
    data = simulate_traffic()
    speed = data.to_frame()
    assert 0.005 < speed.isna().to_numpy().mean() < 0.03
    by_hour = speed.groupby(speed.index.hour).mean().mean(axis=1)
    assert by_hour[8] < 0.75 * by_hour[2]
    change = np.nan_to_num(speed.diff())
    source, target = data.edge_index.numpy()
    assert (change[1:, source] * change[:-1, target]).mean() > 2 * (change[1:, target] * change[:-1, source]).mean()
