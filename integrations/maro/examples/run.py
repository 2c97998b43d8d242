"""MARO's usual entry point, as its own examples call it: python run.py cim.yml --seed 0"""

import argparse

from maro.cli.local.commands import run

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("workflow")
parser.add_argument("--seed", type=int)
flags = parser.parse_args()
run(conf_path=flags.workflow, seed=flags.seed)
