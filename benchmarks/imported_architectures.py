"""Imports each decoder of Transformers that the library lacks, as a tiny random checkpoint.

It counts those that give Transformers' logits and greedy tokens, and lists the rest with the cause.
"""

import argparse
import sys
import warnings
from collections import defaultdict
from pathlib import Path

import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import harness
from lumora.errors import LumoraError
from lumora.models.architectures.families import FAMILIES

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from support.tiny_architectures import TOLERANCE, NoTinyFormError, compare_decoder


def verdict(name: str, device: str) -> str:
    try:
        error, has_same_tokens, rounding = compare_decoder(name, device)
    except NoTinyFormError:
        return "not tried, since its default config does not shrink to one that runs"
    except LumoraError as refusal:
        cause = str(refusal).rpartition(", since ")[2].partition(": load ")[0]
        return f"refused, since {cause.partition(' (')[0].partition(', which must')[0]}"
    harness.progress(f"{name}: {error:.1e}")
    if has_same_tokens and TOLERANCE <= error < 2 * rounding:
        return "differs by about Transformers' own error against float64"
    return "agrees" if error < TOLERANCE and has_same_tokens else "DIFFERS"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    names = [x for x in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES if x not in FAMILIES]
    parser.add_argument("--only", type=harness.some_of(names), default=names)
    parser.add_argument("--device", default="reference", help="default: the interpreter")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    found = defaultdict[str, list[str]](list)
    for name in args.only:
        found[verdict(name, args.device)].append(name)
    print("| Result | Count | Model types |\n|---|---|---|")
    for result, listed in sorted(found.items(), key=lambda x: -len(x[1])):
        print(f"| {result} | {len(listed)} | {', '.join(listed)} |")
    sys.exit("DIFFERS" in found)


if __name__ == "__main__":
    main()
