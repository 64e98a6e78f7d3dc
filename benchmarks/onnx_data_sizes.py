"""Models whose sizes depend on their data, against ONNX Runtime: speech, and detection.

- Piper runs with its noise set to zero, and must give the same waveform.
- Kokoro feeds its vocoder the phases of spectra that hold only rounding error. That is its noise,
  and no two runtimes agree on it. With those phases set to zero it must give the same waveform, and
  as it is shipped the same length. Its spectrum is then compared, as is ONNX Runtime's own with
  its optimiser off. The style is zeros, and not one of the voices.
- DETR is exported from Transformers, with a threshold and suppression added to its graph.
"""

import argparse
import json
import tempfile
from collections.abc import Iterator
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.parser
import onnxruntime
from huggingface_hub import hf_hub_download

import harness
import lumora.onnx
from family_races import session

PIPER = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
KOKORO, DETR = "onnx-community/Kokoro-82M-v1.0-ONNX", "facebook/detr-resnet-50"
PHONEMES = (
    "ɡˈʊd mˈɔːɹnɪŋ.",  # noqa: RUF001
    "ðə ɹˈɪvɚ slˈoʊz dˈaʊn ænd dɹˈɑːps ðə sˈænd.",  # noqa: RUF001
    "ˈiːtʃ flˈʌd lˈeɪz ɐ lˈɪɾəl mˈoːɹ ɑːn ðə bˈæŋks, "  # noqa: RUF001
    "ʌntˈɪl ðə wˈɔːɾɚ ɹˈʌnz əbˌʌv ðə fˈiːldz ɑːn ˈiːðɚ sˈaɪd.",  # noqa: RUF001
)
KOKORO_PHASES = "/decoder/decoder/generator/Where_1"
KOKORO_MAGNITUDES = "/decoder/decoder/generator/Sqrt_output_0"
SPECTRUM_FRAME = 1024
SUPPRESSION = """<ir_version: 9, opset_import: ["" : 17]>
suppress (float[1, 100, 92] logits, float[1, 100, 4] pred_boxes) => (int64[n, 3] kept, float[n, 4] boxes)
<int64[1] first = {0}, int64[1] last = {-1}, int64[1] most = {100}, int64[2] pair = {0, 2},
 float[1] overlap = {0.5}, float[1] lowest = {0.02}> {
    probabilities = Softmax(logits)
    objects = Slice(probabilities, first, last, last)
    scores = Transpose<perm = [0, 2, 1]>(objects)
    kept = NonMaxSuppression<center_point_box = 1>(pred_boxes, scores, most, overlap, lowest)
    places = Gather<axis = 1>(kept, pair)
    boxes = GatherND(pred_boxes, places)
}"""  # noqa: E501


def timed(name: str, case: str, ours: Any, peer: Any, feed: Any, args: Any) -> harness.Row:
    sides = {"Lumora": partial(ours, feed), "ONNX Runtime": partial(peer.run, None, feed)}
    seconds = harness.in_turns({k: harness.repeated(x) for k, x in sides.items()}, args.rounds)
    times = {f"{side}, ms": 1000 * seconds[side] for side in reversed(sides)}
    speed = seconds["ONNX Runtime"] / seconds["Lumora"]
    return {"model": name, "input": case, **times, "speed": speed}


def piper(args: argparse.Namespace) -> Iterator[harness.Row]:
    path = hf_hub_download(*PIPER)
    settings = json.loads(Path(hf_hub_download(PIPER[0], f"{PIPER[1]}.json")).read_bytes())
    codes = settings["phoneme_id_map"]
    ours = lumora.onnx.load(path, dims={"phonemes": 512}, search=args.search, threads=args.threads)
    peer = session(path, args.threads)
    for text in PHONEMES:
        ids = np.array([[codes[x][0] for x in "_".join(f"^{text}$")]])
        feed = {"input": ids, "input_lengths": np.array([ids.size])}
        feed["scales"] = np.array([0, 1, 0], np.float32)
        error = harness.require_agreement("Piper", ours(feed)[0], peer.run(None, feed)[0], 1e-3)
        yield timed("Piper", f"{len(text)} phonemes", ours, peer, feed, args) | {"error": error}


def spectrum(waveform: Any) -> Any:
    """Each frequency's mean level, in decibels."""
    frames = np.lib.stride_tricks.sliding_window_view(np.ravel(waveform), SPECTRUM_FRAME)
    magnitudes = np.abs(np.fft.rfft(frames[:: SPECTRUM_FRAME // 4] * np.hanning(SPECTRUM_FRAME)))
    return 20 * np.log10(magnitudes + 1e-6).mean(axis=0)


def without_phases(path: str) -> onnx.ModelProto:
    model = onnx.load(path)
    (node,) = (x for x in model.graph.node if x.name == KOKORO_PHASES)
    node.op_type, node.input[:] = "Sub", [KOKORO_MAGNITUDES] * 2
    return model


def kokoro(args: argparse.Namespace) -> Iterator[harness.Row]:
    path = hf_hub_download(KOKORO, "onnx/model.onnx")
    tokenizer = json.loads(Path(hf_hub_download(KOKORO, "tokenizer.json")).read_bytes())
    codes, dims = tokenizer["model"]["vocab"], {"sequence_length": 512}
    load = partial(lumora.onnx.load, dims=dims, search=args.search, threads=args.threads)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    ours, peer = load(path), session(path, args.threads)
    plain, quiet = onnxruntime.InferenceSession(path, options), without_phases(path)
    our_quiet, their_quiet = load(quiet), onnxruntime.InferenceSession(quiet.SerializeToString())
    for text in PHONEMES:
        feed = {"input_ids": np.array([[0, *(codes[x] for x in text), 0]])}
        feed |= {"style": np.zeros((1, 256), np.float32), "speed": np.ones(1, np.float32)}
        waveforms = our_quiet(feed)[0], their_quiet.run(None, feed)[0]
        error = harness.require_agreement("Kokoro", *waveforms, 0.05)
        found, expected = np.asarray(ours(feed)[0]), peer.run(None, feed)[0]
        harness.require_agreement("Kokoro's length", found.shape, expected.shape, 0)
        gaps = [spectrum(x) - spectrum(expected) for x in (found, plain.run(None, feed)[0])]
        ours_off, theirs_off = (float(np.abs(gap).mean()) for gap in gaps)
        row = timed("Kokoro", f"{len(text)} phonemes", ours, peer, feed, args) | {"error": error}
        yield row | {"spectrum, dB off": ours_off, "ONNX Runtime's own": theirs_off}


def pretrained_detr() -> Any:
    """With Transformers' own ResNet as its backbone, where the checkpoint names timm's."""
    from transformers import DetrConfig, DetrForObjectDetection, ResNetConfig

    config = DetrConfig.from_pretrained(DETR)
    config.backbone_config = ResNetConfig(out_features=[f"stage{i}" for i in (1, 2, 3, 4)])
    parts = {"conv": "convolution", "bn": "normalization"}
    names = {rf"model\.{old}1\.": f"model.embedder.embedder.{new}." for old, new in parts.items()}
    for stage, (i, (old, new)) in product(range(4), enumerate(parts.items())):
        theirs, own = rf"layer{stage + 1}\.(\d+)\.", rf"encoder.stages.{stage}.layers.\1."
        names[rf"{theirs}downsample\.{i}\."] = f"{own}shortcut.{new}."
        names |= {rf"{theirs}{old}{k + 1}\.": f"{own}layer.{k}.{new}." for k in range(3)}
    model, loading = DetrForObjectDetection.from_pretrained(
        DETR, config=config, key_mapping=names, output_loading_info=True
    )
    if loading["missing_keys"]:
        raise SystemExit(f"DETR lacks the weights {sorted(loading['missing_keys'])[:3]}")
    return model


def export_detector(path: Path, example: Any) -> None:
    import torch

    class Detector(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.detr = pretrained_detr()

        def forward(self, image: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
            found = self.detr(pixel_values=image)
            return found.logits, found.pred_boxes

    names = ["logits", "pred_boxes"]
    settings: Any = {"input_names": ["image"], "output_names": names, "opset_version": 17}
    torch.onnx.export(
        Detector().eval(), (torch.from_numpy(example),), path, dynamo=False, **settings
    )
    detector, suppression = onnx.load(path), onnx.parser.parse_model(SUPPRESSION).graph
    detector.graph.node.extend(suppression.node)
    detector.graph.initializer.extend(suppression.initializer)
    detector.graph.output.extend(suppression.output)
    onnx.save(detector, path)


def detr(args: argparse.Namespace) -> Iterator[harness.Row]:
    from sklearn.datasets import load_sample_images

    photos = np.stack(load_sample_images().images) / 255  # 427 x 640, under CC BY 2.0.
    images = ((photos - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).astype(np.float32)
    images = np.ascontiguousarray(images.transpose(0, 3, 1, 2))[:, None]
    with tempfile.TemporaryDirectory() as folder:
        export_detector(path := Path(folder, "detr.onnx"), images[0])
        ours = lumora.onnx.load(path, search=args.search, threads=args.threads)
        peer = session(path, args.threads)
        for image in images:
            feed = {"image": image}
            found, (_, all_boxes, kept, boxes) = ours(feed), peer.run(None, feed)
            harness.require_agreement("DETR's boxes", found["pred_boxes"], all_boxes, 1e-4)
            harness.require_agreement("the boxes that are kept", found["kept"], kept, 0)
            error = harness.require_agreement("their corners", found["boxes"], boxes, 1e-4)
            yield timed("DETR", f"{len(kept)} boxes", ours, peer, feed, args) | {"error": error}


MODELS = {"piper": piper, "kokoro": kokoro, "detr": detr}


def main() -> None:
    parser = harness.options(__doc__)
    parser.add_argument("--only", type=harness.some_of(MODELS), default=list(MODELS))
    args = parser.parse_args()
    onnxruntime.disable_telemetry_events()
    tables = {f"{x}: speed over ONNX Runtime's": list(MODELS[x](args)) for x in args.only}
    harness.publish(tables, args)


if __name__ == "__main__":
    main()
