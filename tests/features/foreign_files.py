"""Eight slides' features, and ways to write them as other tools do."""

import h5py
import numpy as np
import torch

FEATURES = {f"s{n}": np.random.default_rng(n).normal(n % 2, 1, (6 + n, 16)).astype(np.float16) for n in range(8)}


def corners(rows):
    """Lay the rows' patches on a grid that is three patches of 512 pixels wide."""
    numbers = np.arange(len(rows))
    return np.column_stack([numbers % 3, numbers // 3]) * 512


def write_h5(path, attributes=None, **arrays):
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        for name, values in arrays.items():
            file.create_dataset(name, data=values, chunks=True)
        for name, values in (attributes or {}).items():
            file[name].attrs.update(values)


def write_pt(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(content, path)


def write_cohort(root, write):
    """Call `write(root, name, rows)` for each slide, and put a list.csv with the label `y` beside the folder."""
    for name, rows in FEATURES.items():
        write(root, name, rows)
    root.with_name("list.csv").write_text("slide_id,y\n" + "".join(f"s{n},{n % 2}\n" for n in range(8)))
    return root
