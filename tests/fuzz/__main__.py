"""`make fuzz`: feeds damaged input to each of our parsers for a while, and prints a table."""

import argparse
import faulthandler
import itertools
import sys

from tests.fuzz.runner import fuzz
from tests.fuzz.targets import TARGETS

ROW = "{:<20}{:>9}{:>16}{:>8}{:>7}{:>16}{:>10}{:>10}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parsers", nargs="*", help=f"Some of {', '.join(TARGETS)}. All by default.")
    parser.add_argument("--seconds", type=float, default=600, help="For each parser.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--case", type=int, help="Run only this case, to repeat a finding.")
    args = parser.parse_args()
    if unknown := set(args.parsers) - TARGETS.keys():
        parser.error(f"there is no parser {min(unknown)!r}")
    faulthandler.enable()
    titles = ("Cases", "Damaged inputs", "Wall s", "CPU s", "Slowest case s", "Peak MiB", "Findings")
    print(ROW.format("Parser", *titles))
    has_findings = False
    for name in args.parsers or TARGETS:
        numbers = itertools.count() if args.case is None else [args.case]
        outcome = fuzz(TARGETS[name][0], args.seed, numbers, seconds=args.seconds)
        times = round(outcome.wall_s), round(outcome.cpu_s), round(outcome.slowest_cpu_s, 2)
        counts = outcome.cases, outcome.damaged_inputs
        print(ROW.format(name, *counts, *times, outcome.peak_bytes >> 20, len(outcome.findings)), flush=True)
        for finding, (number, details) in outcome.findings.items():
            has_findings = True
            again = f"make fuzz ARGS='{name} --seed {args.seed} --case {number}'"
            print(f"\n{finding}. Repeat it with {again}\n{details}", file=sys.stderr)
    sys.exit(has_findings)


if __name__ == "__main__":
    main()
