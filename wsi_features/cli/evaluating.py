"""The command evaluate."""

import argparse

from wsi_features.api.evaluation import run_evaluation
from wsi_features.cli.options import given_options
from wsi_features.cli.progress import Display
from wsi_features.cli.training import print_findings


def evaluate(arguments: argparse.Namespace) -> int:
    options = given_options(arguments)
    with Display() as display:
        findings = run_evaluation(arguments.tables, arguments.to, options, display, arguments.command_line)
    print_findings(findings)
    return 0
