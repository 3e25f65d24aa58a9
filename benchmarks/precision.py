"""What a lower precision does to the features, and to a linear probe on them."""

import shutil
import sys
from itertools import product

import h5py
import numpy as np
from PIL import Image

import wsi_features
from benchmarks.measure import print_table
from benchmarks.models import encoder_options
from wsi_features.encoders.backends.agreement import cosines


def _encoder_arguments(model):
    """Give the options of `encoder_options` as keyword arguments."""
    options = encoder_options(model)
    weights = options[3] if "--weights" in options else None
    return {"encoder": options[1], "weights": weights}


def precision(root, arguments):
    """`--tiles` holds train/CLASS/* and test/CLASS/* pictures of one size."""
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    if not arguments.tiles:
        print("The suite `precision` needs --tiles.", file=sys.stderr)
        return
    bags = root / "tiles"
    shutil.rmtree(bags, ignore_errors=True)
    bags.mkdir(parents=True)
    labels = {}
    for split in ("train", "test"):
        paths = sorted((arguments.tiles / split).glob("*/*"))
        labels[split] = [path.parent.name for path in paths]
        with h5py.File(bags / f"{split}.h5", "w") as bag:
            bag["imgs"] = np.stack([Image.open(path).convert("RGB") for path in paths])
    rows = []
    for model in arguments.models:
        encoder = _encoder_arguments(model)
        exact = None
        for name in ("fp32", "bf16", "int8"):
            if name in arguments.without:
                continue
            out = bags / f"{model}-{name}"
            try:
                wsi_features.extract(bags=bags, out=out, precision=name, **encoder)
            except wsi_features.WsiFeaturesError as error:
                rows.append([model, name, f"refused: {error.cause}", "", ""])
                continue
            train, test = (wsi_features.load_features(out, split).features for split in labels)
            exact = test if exact is None else exact
            probe = make_pipeline(StandardScaler(), LogisticRegression(max_iter=2000)).fit(train, labels["train"])
            plain, centred = cosines(test, exact)
            agreement = [f"{values.mean():.4f} ({values.min():.4f})" for values in (plain, centred)]
            rows.append([model, name, *agreement, f"{probe.score(test, labels['test']):.1%}"])
    print_table("Precision", ["", "", "Cosine to fp32 (lowest)", "After centring (lowest)", "Linear probe"], rows)


def half_size(root, arguments):
    """What --half-size does to the features of real slides, each taken for a 40x scan and tiled at 20x."""
    if not arguments.real_slides:
        print("The suite `half_size` needs --real-slides.", file=sys.stderr)
        return
    folder = root / "half-size"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    rows = []
    for model, path in product(arguments.models, arguments.real_slides):
        features = []
        (folder / "list.csv").write_text(f"slide_id,path,mpp\ns,{path.absolute()},0.25\n")
        # An mpp a little finer than 20x keeps a level of exactly half the size from being chosen.
        settings = _encoder_arguments(model) | {"mpp": 0.47, "patch_size": 272}
        for is_half in (False, True):
            out = folder / f"{model}-{path.stem}-{is_half}"
            wsi_features.extract(folder / "list.csv", out=out, half_size=is_half, overlap=136, **settings)
            features.append(wsi_features.load_features(out, "s").features)
        agreement = [f"{values.mean():.4f} ({values.min():.4f})" for values in cosines(*features)]
        rows.append([model, path.name, len(features[0]), *agreement])
    print_table("Half size", ["", "", "Patches", "Cosine to full size (lowest)", "After centring (lowest)"], rows)
