"""The mine command."""

import argparse
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from wsi_features.base.errors import RunError
from wsi_features.base.options.declaring import build, flag, options_of
from wsi_features.base.options.extracting import Mining
from wsi_features.cli.options import given_options
from wsi_features.cli.progress import Display
from wsi_features.cli.runs import run_job
from wsi_features.cli.text import console, counted, print_group, print_warnings
from wsi_features.encoders.catalogue.names import is_own_code
from wsi_features.encoders.catalogue.presets import preset_of
from wsi_features.jobs.job import Job
from wsi_features.other_inputs.mining.corpus import Corpus
from wsi_features.other_inputs.mining.formats import open_dataset
from wsi_features.other_inputs.mining.matrices import open_matrix
from wsi_features.other_inputs.mining.negatives import Miner, read_positives, write_lines
from wsi_features.other_inputs.mining.results import require_replaceable_lines

_MATRICES = ("queries", "documents", "positives")
_FOR_DATASETS = ("encoders", "weights", "precision", "store_dtype", "split", "limit", "ray")
_WAYS = "Give --queries, --documents and --positives; or else --dataset and --encoder."


def mine(arguments: argparse.Namespace) -> int:
    given = given_options(arguments)
    mining = build(Mining, given)
    needed, foreign = (("encoders",), _MATRICES) if arguments.dataset else (_MATRICES, _FOR_DATASETS)
    for name in (*foreign, *needed):
        if (getattr(arguments, name) is None) == (name in needed):
            raise RunError(f"{flag(name)} {'is missing' if name in needed else 'does not apply here'}.", _WAYS)
    options = {name: value for name, value in given.items() if name not in options_of(Mining)}
    job = Job.from_options(**{"out": "mined" if mining.dataset else "mined.jsonl"} | options)
    return _from_dataset(mining.dataset, mining, job, arguments.ray) if mining.dataset else _from_matrices(mining, job)


def _from_matrices(mining: Mining, job: Job) -> int:
    paths = [getattr(mining, name) for name in _MATRICES]
    if job.out.is_dir() or job.out.resolve() in [path.resolve() for path in paths]:
        raise RunError(f"{job.out} is a folder, or one of the inputs.", "Give --out the name of a new file.")
    require_replaceable_lines(job.out)
    queries, documents = map(open_matrix, paths[:2])
    positives = read_positives(paths[2], queries, documents)
    with Display() as display:
        miner = Miner(mining.top_k, job.runtime, display)
        write_lines(job.out, miner.records(queries, documents, positives))
    console().print(f"{_recall(miner)}\nOutput: {job.out}")
    return 0


def _from_dataset(dataset: Path, mining: Mining, job: Job, ray: str | None) -> int:
    out = console()
    preset_of(job.models.encoders[0])  # a mistyped name should not wait for the dataset
    with closing(Corpus(open_dataset(dataset, mining.split), job.out, job.runtime.lease_seconds)) as corpus:
        corpus.stage(job.inputs.limit)
        print_warnings(out, corpus.warnings())
        print_group(out, "Unreadable", "red", [(*item, "") for item in corpus.unreadable.items()], "", limit=None)
        worst = int(bool(corpus.unreadable))
        for side in ("queries", "documents"):
            status, tally = run_job(replace(job, out=corpus.cache(side), source=corpus.source(side)), ray, None)
            if status > 1 or any(item.state == "failed" for item in tally.outcomes.values()):
                return status
            worst = max(worst, status)
            out.print()
        with Display() as display:
            miner = Miner(mining.top_k, job.runtime, display)
            is_clip = not is_own_code(job.models.encoders[0])
            documents, mined = corpus.mine(tally.plan.encoders[0], miner, cosines=is_clip)
    if worst:
        out.print(f"Left out: what failed above, and so {counted(corpus.left_out, 'query')}.", style="yellow")
    out.print(f"{_recall(miner)}\nOutput: {documents} and {mined}")
    return worst


def _recall(miner: Miner) -> str:
    share = miner.found / miner.queries
    return f"{counted(miner.queries, 'query')}; for {share:.1%} the positive is among the top {miner.top_k}."
