"""The README's figures."""

from pathlib import Path
from statistics import geometric_mean

from benchmarks import accuracy_tables
from benchmarks.markdown import number
from benchmarks.tables import LEAST_NODES, read, speed_rows


def headline(folder: Path) -> list[str]:
    speed, scale = speed_rows(folder), read(folder, "scale").set_index(["nodes", "model"])
    speed, layers = speed[speed.nodes >= LEAST_NODES], read(folder, "dropin").dropna(subset="ratio")
    peer, pygt = speed["ratio"].dropna(), speed["PyG-T ratio"].dropna()
    dropin, memory = layers.groupby("nodes")["ratio"].agg(geometric_mean), scale["whole GB"].sort_index()
    pems = accuracy_tables.read(folder, "pems08").query("form == 'default'").sort_values("val mae")
    mae, best = pems.set_index("model").mae, pems[pems.model != "stid"].iloc[0]
    best_partitioned = read(folder, "partitions").sort_values("peak GB").iloc[0]
    lines = [
        f"From {LEAST_NODES} to {speed.nodes.max():,} nodes, a training step is {geometric_mean(peer):.1f} times as "
        f"fast as that of the fastest peer or dense baseline, and {geometric_mean(pygt):.1f} times as fast as PyG-T's. "
        f"Single cases range from {number(peer.min(), 2)} to {number(peer.max(), 2)} times.",
        f"In PyG-T's own loop, the drop-in layers are {dropin[20]:.1f} times as fast at 20 nodes, and "
        f"{dropin[11_160]:.0f} times at 11,160.",
        f"Every model trains on 100,000 nodes within {memory[100_000].max():.1f} GB, and DCRNN on a million within "
        f"{memory[1_000_000]['dcrnn']:.0f} GB, or {best_partitioned['peak GB']:.1f} GB in "
        f"{best_partitioned.partitions} partitions.",
        f"On the last 25 days of PEMS08, `{best.model}` reaches an MAE of {best.mae:.2f}, against {mae['stid']:.2f} "
        f"for STID, which reads no graph, and {mae['linear']:.2f} for a linear map.",
    ]
    return ["\n".join(f"- {line}" for line in lines)]
