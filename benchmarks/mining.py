"""`mine` against FAISS's flat index, each a whole process from .npy files to JSON Lines."""

import json
import sys

import numpy as np

from benchmarks.measure import interleave, print_table, spread

_FAISS = """
import json, sys
import faiss, numpy as np
queries, documents, positives = map(np.load, sys.argv[1:4])
index = faiss.IndexFlatIP(documents.shape[1])
index.add(documents)
with open(sys.argv[4], "w") as file:
    for top, positive in zip(index.search(queries, 100)[1], positives):
        print(json.dumps({"negative_passages": top[top != positive].tolist()}), file=file)
"""


def mining(root, arguments):
    folder = root / "mining"
    random = np.random.default_rng(0)
    rows = []
    folder.mkdir(parents=True, exist_ok=True)
    files = {name: folder / f"{name}.npy" for name in ("queries", "documents", "positives")}
    outs = {"FAISS": folder / "faiss.jsonl", "wsi-features": folder / "ours.jsonl"}
    options = [f"--{name}={path}" for name, path in files.items()]
    commands = {
        "FAISS": [sys.executable, "-c", _FAISS, *files.values(), outs["FAISS"]],
        "wsi-features": [sys.executable, "-m", "wsi_features", "mine", *options, "--out", outs["wsi-features"]],
    }
    for width in arguments.dimensions:
        np.save(files["queries"], random.standard_normal((10_000, width), np.float32))
        np.save(files["documents"], random.standard_normal((1_000_000, width), np.float32))
        np.save(files["positives"], np.arange(10_000))
        results = interleave(commands, {}, arguments.rounds)
        theirs, ours = (
            [set(json.loads(line)["negative_passages"]) for line in path.read_text().splitlines()]
            for path in outs.values()
        )
        rows.append(
            [
                width,
                *(spread(run.seconds for run in runs) for runs in results.values()),
                spread((b.seconds / a.seconds for a, b in zip(*results.values(), strict=True)), 2),
                " and ".join(f"{max(run.megabytes for run in runs):,.0f}" for runs in results.values()),
                f"{sum(a == b for a, b in zip(theirs, ours, strict=True)):,}",
            ]
        )
    header = ["Dimensions", "FAISS, s", "wsi-features, s", "Ratio", "Peak MB", "Queries with the same set"]
    print_table("Mining: 10,000 queries, a million documents, top 100", header, rows)
