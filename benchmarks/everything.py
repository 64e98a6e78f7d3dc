"""Every benchmark in turn, each into a file. A later run does only those that have no file yet."""

import argparse
import subprocess
import sys
import time
from pathlib import Path

import harness

# Each result's name, and its command. The first group alternates sides, and so takes `--rounds`.
TIMED = {
    "language_model": "language_model.py --widths 16,q8,q4",
    "speculation": "speculation.py",
    "kv_caches": "speculation.py --caches --widths 16",
    "matmul": "matmul.py",
    "attention": "attention.py",
    "attention_backward": "attention_backward.py --search 0",
    "rl": "rl.py",
    "training": "training.py",
    "families": "families.py",
    "warm_starts": "families.py --starts",
    "retrieval": "retrieval.py",
    "imported": "imported.py",
    "torch_models": "torch_models.py",
    "suite": "suite.py",
    "networks": "networks.py",
    "onnx_shipped": "onnx_shipped.py",
    "onnx_data_sizes": "onnx_data_sizes.py",
    "algorithms": "algorithms.py",
    "tiny_call": "tiny_call.py",
    "start": "start.py",
    "start_q8": "start.py --quantize q8",
    "start_q4": "start.py --quantize q4",
    "busy_core": "busy_core.py",
    "gguf_model": "gguf_model.py",
    "chat_service": "chat_service.py",
    "service": "service.py --overload 30",
    "scaling": "scaling.py",
    "shapes_1b": "language_model.py --shapes llama-3.2-1b --widths 16,q8,q4 --json",
    "deep_context": "language_model.py --shapes llama-3.2-1b-eighth --only depth --depth 8192",
    "experts": "language_model.py --shapes qwen3-moe-2-layers --peers llama",
    "vision_language": "vision_language.py --width 1024 --height 256",
    "workers": "workers.py --search 0",
    "webgpu": "webgpu.py --search 30",
    "search_study": "search_study.py --trials 12",
    "compile_time": "compile_time.py --against 1fff424",
    "regression": "regression.py 1fff424",
}
UNTIMED = {
    "decode_step": "decode_step.py",
    "large_graphs": "large_graphs.py",
    "quality": "quality.py",
    "quality_16": "quality.py --widths 16 --sides lumora --tensor-cores",
    "peak_memory": "peak_memory.py",
    "finetune": "finetune.py --search 0",
    "architectures": "architectures.py --search 0",
    "imported_architectures": "imported_architectures.py",
    "onnx_nodes": "onnx_nodes.py",
    "torch_tables": "torch_tables.py",
    "torch_tables_cpu": "torch_tables.py --table ops --device cpu --entries 200 --samples 1",
    "accuracy": "accuracy.py",
}


def main() -> None:
    known = TIMED | UNTIMED
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", type=harness.some_of(known), default=list(known))
    parser.add_argument("--rounds", type=harness.positive, help="(default: each script's own)")
    parser.add_argument("--results", type=Path, default=Path("bench-results"), metavar="FOLDER")
    args = parser.parse_args()
    args.results.mkdir(parents=True, exist_ok=True)
    failed = []
    for name in args.only:
        if (result := args.results / f"{name}.txt").exists():
            continue
        script, *options = known[name].split()
        options += ["--rounds", str(args.rounds)] * bool(args.rounds and name in TIMED)
        start, log = time.monotonic(), result.with_suffix(".log")
        with log.open("w") as messages:
            command = [sys.executable, Path(__file__).with_name(script), *options]
            done = subprocess.run(command, stdout=subprocess.PIPE, stderr=messages, text=True)
        print(done.stdout, end="", flush=True)
        outcome = f"failed: see {log}" if done.returncode else "done"
        harness.progress(f"{name}, after {time.monotonic() - start:.0f} s: {outcome}")
        if done.returncode:
            failed.append(name)
        else:
            result.write_text(done.stdout, "utf-8")
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
