"""The mine command."""

import argparse
from collections.abc import Sequence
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
from wsi_features.encoders.catalogue.names import is_user_code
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
    options = given_options(arguments)
    mining = build(Mining, options)
    if arguments.dataset:
        _require_options(arguments, needed=("encoders",), refused=_MATRICES)
    else:
        _require_options(arguments, needed=_MATRICES, refused=_FOR_DATASETS)
    job_options = {name: value for name, value in options.items() if name not in options_of(Mining)}
    job_options.setdefault("out", "mined" if mining.dataset else "mined.jsonl")
    job = Job.from_options(**job_options)
    if mining.dataset:
        return _from_dataset(mining.dataset, mining, job, arguments.ray)
    return _from_matrices(mining, job)


def _require_options(arguments: argparse.Namespace, *, needed: Sequence[str], refused: Sequence[str]) -> None:
    for name in refused:
        if getattr(arguments, name) is not None:
            raise RunError(f"{flag(name)} does not apply here.", _WAYS)
    for name in needed:
        if getattr(arguments, name) is None:
            raise RunError(f"{flag(name)} is missing.", _WAYS)


def _from_matrices(mining: Mining, job: Job) -> int:
    paths = [getattr(mining, name) for name in _MATRICES]
    if job.out.is_dir() or job.out.resolve() in [path.resolve() for path in paths]:
        raise RunError(f"{job.out} is a folder, or one of the inputs.", "Give --out the name of a new file.")
    require_replaceable_lines(job.out)
    queries_path, documents_path, positives_path = paths
    queries = open_matrix(queries_path)
    documents = open_matrix(documents_path)
    positives = read_positives(positives_path, queries, documents)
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
        unreadable = [(name, reason, "") for name, reason in corpus.unreadable.items()]
        print_group(out, "Unreadable", "red", unreadable, "", limit=None)
        worst_status = 1 if unreadable else 0
        for side in ("queries", "documents"):
            side_job = replace(job, out=corpus.cache(side), source=corpus.source(side))
            status, tally = run_job(side_job, ray, None)
            if status > 1 or any(outcome.state == "failed" for outcome in tally.outcomes.values()):
                return status
            worst_status = max(worst_status, status)
            out.print()
        with Display() as display:
            miner = Miner(mining.top_k, job.runtime, display)
            is_clip = not is_user_code(job.models.encoders[0])
            documents, mined = corpus.mine(tally.plan.encoders[0], miner, cosines=is_clip)
    if worst_status:
        out.print(f"Left out: what failed above, and so {counted(corpus.left_out, 'query')}.", style="yellow")
    out.print(f"{_recall(miner)}\nOutput: {documents} and {mined}")
    return worst_status


def _recall(miner: Miner) -> str:
    share = miner.hits / miner.queries
    return f"{counted(miner.queries, 'query')}; for {share:.1%} the positive is among the top {miner.top_k}."
