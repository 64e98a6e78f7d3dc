"""A loaded language model: logits, generation and reports, on top of its engine."""

import os
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import closing
from itertools import chain
from typing import Any, TypeAlias
from weakref import WeakSet

import numpy as np
from numpy.typing import NDArray

from lumora import formats
from lumora.errors import LumoraError
from lumora.models.architectures.llama import Llama
from lumora.models.architectures.smolvlm import SmolVLM
from lumora.models.checks import non_negative, whole_number
from lumora.models.cost import Cost, distinct_weights, forward_cost
from lumora.models.draft_choice import check_vocabulary
from lumora.models.engine.drafter import Drafter
from lumora.models.engine.encoder_step import EncoderInput
from lumora.models.engine.model_drafter import ModelDrafter
from lumora.models.engine.scheduler import Engine
from lumora.models.engine.sequence import DeviceSampling, Sequence
from lumora.models.graph_export import uncached_graph
from lumora.models.kinds import LANGUAGE, LibraryModel
from lumora.models.layers.config import DecoderConfig
from lumora.models.layers.decoder import Decoder
from lumora.models.penalties import Penalties
from lumora.models.prompts import PromptBuilder
from lumora.models.sampling import Sampler
from lumora.models.sampling_settings import SamplingSettings, resolve
from lumora.models.source import Source
from lumora.models.text.tokenizer import Tokenizer
from lumora.models.vision.encoder import Prompt, VisionEncoder

DraftName: TypeAlias = "Model | str | os.PathLike[str]"


class Model(LibraryModel):
    """A language model, as `load` returns it.

    Generators and threads may share one. They take turns, and each computes again whatever
    another has evicted from the cache.
    """

    kind = LANGUAGE

    def __init__(
        self,
        network: Decoder,
        source: Source,
        cache_tokens: int,
        draft_loader: "Callable[..., Model] | None" = None,
        **options: Any,
    ) -> None:
        super().__init__(source)
        self.context, self.vocab_size = network.context, network.config.vocab_size
        self._network = network
        self._vision = None
        if isinstance(network, SmolVLM):
            self._vision = VisionEncoder(network, source, **options)
        self.image_token_id = self._vision.token_id if self._vision else None
        self.has_encoder = network.config.encoder is not None
        self.decoder_start = start = source.decoder_start() if self.has_encoder else []
        encoder = network.config.encoder
        self.max_prompt_tokens = encoder.positions if encoder else self.context
        self._prompts = PromptBuilder(
            network.config, source.name, self.context, self._vision, start
        )
        # This reads the tokenizer, so that a damaged one is reported before the long compile.
        self.eos_ids = source.eos_ids()
        self._generation_config = source.generation_config
        # On a mesh, all ranks must continue with the same token, whatever each has drawn.
        self._agree_on_token = getattr(options.get("device"), "agree", int)
        self._draft_loader = draft_loader  # From a name and `_check_draft` to a model.
        self._named_drafts, self._checked_drafts = dict[str, Model](), WeakSet[Model]()
        self.engine = Engine(network, cache_tokens, self.eos_ids, self._vision, **options)

    @property
    def tokenizer(self) -> Tokenizer:
        """The checkpoint's tokenizer. One that has none still works on ids."""
        return self._source.tokenizer

    @property
    def bytes_per_weight(self) -> float:
        """The mean over all of the weights, with their scales."""
        weights = distinct_weights(self._network)
        return sum(x.nbytes for x in weights) / sum(x.size for x in weights)

    @property
    def memory_bytes(self) -> int:
        """Its weights, its KV cache when that is full, and the scratch memory of prefill."""
        prefill, example = self.engine.programs()["prompt"]
        weights = sum(x.nbytes for x in distinct_weights(self._network))
        return weights + self.engine.cache_bytes + prefill.report(*example).scratch_bytes

    def logits(
        self,
        ids: Iterable[int],
        *,
        images: Iterable[Any] = (),
        decoder_ids: Iterable[int] | None = None,
    ) -> NDArray[np.float32]:
        """The logits after each position, from an empty context: `[positions, vocab_size]`.

        If the model `has_encoder`, that takes `ids`, and the positions are those of `decoder_ids`.
        """
        prompt, source = self._prompts.request(ids, images, decoder_ids)
        logits, start = np.empty((len(prompt), self.vocab_size), np.float32), 0
        with self.engine.lock:
            for chunk in map(np.asarray, self.engine.all_logits(prompt, source)):
                logits[start : start + len(chunk)] = chunk
                start += len(chunk)
        return logits

    def next_logits(self, ids: Iterable[int], *, images: Iterable[Any] = ()) -> NDArray[np.float32]:
        """The logits after the last position, as `generate` gets them: a cached prefix is used."""
        with self.engine.lock, closing(self.sequence(ids, images=images)) as sequence:
            self.engine.run_until_ready(sequence)
            return sequence.logits

    def surprise(self, ids: Iterable[int]) -> NDArray[np.float64]:
        """The negative log-probability of each of `ids` but the first, given those before it.

        Only one chunk's logits are in memory at a time.
        """
        if self.has_encoder:
            raise LumoraError(
                f"{self._source.name} has an encoder, so it does not predict its input"
            )
        ids, nats = self._prompts.from_text(ids), []
        with self.engine.lock:
            chunks = map(np.asarray, self.engine.all_logits(Prompt(ids[:-1])))
            for row, target in zip(chain.from_iterable(chunks), ids[1:], strict=True):
                shifted = row - row.max()
                nats.append(np.log(np.exp(shifted).sum(dtype=np.float64)) - shifted[target])
        return np.array(nats, np.float64)

    def sampling_settings(self, **request: Any) -> SamplingSettings:
        """These settings, with the checkpoint's in place of those that are left out or None."""
        return resolve(self._generation_config, **request)

    def generate(
        self,
        ids: Iterable[int],
        *,
        images: Iterable[Any] = (),
        max_tokens: int | None = None,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        ignore_eos: bool = False,
        min_p: float | None = None,
        typical_p: float | None = None,
        repetition_penalty: float | None = None,
        decoder_ids: Iterable[int] | None = None,
        speculate: bool | None = None,
        draft: "DraftName | None" = None,
    ) -> Iterator[int]:
        """Yield each token that follows `ids`, as it is made.

        It ends before an end token, after `max_tokens`, or when the context is full. A prefix
        that `ids` shares with an earlier call is not computed again. `images` are files or Pillow
        images, one for each image token in `ids`.

        If the model `has_encoder`, that takes `ids`, and the answer follows `decoder_ids`: by
        default the checkpoint's start token.

        A `temperature` of 0 is greedy. Above that, a sampling setting that is None is as the
        checkpoint's `generation_config.json` says.

        Speculation checks several guessed tokens in one step wherever that is faster, and changes
        no token. The guesses come from the text so far, and from `draft`: a small model with the
        same tokenizer, or its name. It is on by default, except on a GPU without a `draft`.
        """
        # Checked outside the generator, so that a mistake is raised by the call that made it.
        settings = self.sampling_settings(
            temperature=non_negative("temperature", temperature),
            top_k=top_k,
            top_p=top_p,
            min_p=min_p,
            typical_p=typical_p,
            repetition_penalty=repetition_penalty,
        )
        sampler = settings.sampler(seed)
        prompt, source = self._prompts.request(ids, images, decoder_ids)
        penalties = Penalties(settings, (x for x in prompt if isinstance(x, int)))
        count = self._token_limit(prompt, max_tokens)
        drafter = self._drafter(speculate, draft, len(prompt) + count, ignore_eos, source)
        return self._generate(prompt, source, count, sampler, penalties, ignore_eos, drafter)

    def sequence(
        self,
        ids: Iterable[int],
        *,
        images: Iterable[Any] = (),
        owner: Hashable = None,
        sampler: Sampler | None = None,
        max_tokens: int | None = None,
        ignore_eos: bool = False,
        speculate: bool | None = False,
        draft: "DraftName | None" = None,
    ) -> Sequence:
        """Give a prompt to `engine`, whose steps serve all open sequences together.

        Cached prefixes are shared only among sequences that have the same `owner`.

        If the device can draw as `sampler` does, the sequence `is_sampled_on_device`. The device
        then draws ahead, but not past `max_tokens`, or past an end token unless `ignore_eos`.

        `speculate` and `draft` are as for `generate`, but speculation is off by default: with it
        the sequence may be ready again right after `append`, which the caller must check.
        """
        prompt, source = self._prompts.request(ids, images)
        count = self._token_limit(prompt, max_tokens)
        sampling = self._device_sampling(sampler, prompt, count, ignore_eos)
        drafter = self._drafter(speculate, draft, len(prompt) + count, ignore_eos, source, owner)
        return self.engine.add(prompt, owner, sampling, source, drafter)

    def load_draft(self, draft: DraftName) -> "Model":
        """The model that `draft=` would use, once it is known to have this one's vocabulary.

        A name is loaded once, with this model's device and threads, and in q8 if this is quantised.
        """
        if isinstance(draft, str | os.PathLike) and self._draft_loader:
            with self.engine.lock:
                if (name := os.fspath(draft)) not in self._named_drafts:
                    self._named_drafts[name] = self._draft_loader(name, self._check_draft)
                    self._checked_drafts.add(self._named_drafts[name])
                return self._named_drafts[name]
        if not isinstance(draft, Model):
            kind = type(draft).__name__
            raise LumoraError(f"draft must be a language model or its name, not a {kind}")
        if draft is self:
            raise LumoraError("a model cannot draft for itself: choose a smaller one")
        if draft not in self._checked_drafts:
            self._check_draft(draft._source, draft._network.config)
            self._checked_drafts.add(draft)
        return draft

    def positions(self, ids: Iterable[int], *, images: Iterable[Any] = ()) -> int:
        """How much of the context a prompt takes: an image takes many positions."""
        return self._prompts.positions(ids, images)

    def room(self, positions: int) -> int:
        """The most tokens that can follow a prompt. An encoder's takes none of the context."""
        taken = len(self._prompts.decoder_start) if self.has_encoder else positions
        return self.context - taken + 1  # The last token is never fed back.

    def reset(self) -> None:
        """Forget the cached prefixes, so that the next call computes all of its prompt."""
        self.engine.clear()

    def tune(self, seconds: float) -> None:
        """Autotune for that much longer, in equal parts for each program. The result is cached."""
        seconds, programs = non_negative("seconds", seconds), self.engine.programs()
        with self.engine.lock:
            for function, example in programs.values():
                function.tune(seconds / len(programs), *example)

    def reports(self) -> dict[str, Any]:
        """What the compiler built: `"prompt"`, `"decode"`, and any other program."""
        return {name: x.function.report(*x.example) for name, x in self.engine.programs().items()}

    def timelines(self) -> dict[str, Any]:
        """What each worker did when, in one call of each program."""
        with self.engine.lock:
            self.engine.clear()  # These calls overwrite the cache.
            timelines = {}
            for name, (function, example) in self.engine.programs().items():
                function(*example)  # A first call would show page faults and threads waking.
                timelines[name] = function.timeline(*example)
        return timelines

    def cost(self, tokens: int, length: int) -> Cost:
        """The least work for a step of `tokens` new tokens, with `length` positions in total."""
        return forward_cost(self._network, tokens, length, self.engine.prefill_types)

    def main_graph(self) -> "formats.Exportable":
        """From ids to logits, with no cache."""
        network = self._network
        if self._vision:  # Images need the library, so the graph is that of the text model.
            network = Llama(network.config, network.weights, **self._load_options())
        return uncached_graph(network)

    def packed(self) -> tuple[dict[str, Any], dict[str, Any], list[Any]]:
        from lumora.models.packed import pack

        if self._vision:
            self._vision.tiling  # noqa: B018  # The file must hold the image processor's settings.
        weights, settings = pack(self._network)
        programs = list(self.engine.programs().values())
        return weights, {"defaults": self._load_options(), **settings}, programs

    def _load_options(self) -> dict[str, Any]:
        return {
            "context": self.context,
            "kv_cache": self._network.cache_dtype.name,
            "activations": self._network.activations,
        }

    def _token_limit(self, prompt: Prompt, max_tokens: int | None) -> int:
        room = self.context - len(prompt) + 1  # The last token is never fed back.
        return room if max_tokens is None else min(room, whole_number("max_tokens", max_tokens, 0))

    def _check_draft(self, source: Source, config: DecoderConfig) -> None:
        if (config.encoder is not None) != self.has_encoder:
            raise LumoraError(
                f"{source.name} cannot draft for {self._source.name}, since only one of them has "
                "an encoder: choose a smaller model of the same family"
            )
        check_vocabulary(self._source, self.vocab_size, source, config.vocab_size)

    def _drafter(
        self,
        speculate: bool | None,
        draft: "DraftName | None",
        max_length: int,
        ignore_eos: bool,
        source: EncoderInput | None,
        owner: Hashable = None,
    ) -> Drafter | None:
        if not isinstance(speculate, bool | np.bool_ | None):
            raise LumoraError(f"speculate must be True, False or None, not {speculate!r}")
        is_off = speculate is not None and not speculate
        if is_off and draft is not None:
            raise LumoraError("a draft model needs speculation: turn that on, or leave draft out")
        is_requested = bool(speculate) or draft is not None
        if is_off or (self.engine.samples_on_device and not is_requested):
            return None
        source_ids, model_drafter = source.array.tolist() if source else [], None
        if draft is not None:
            draft_model, agree = self.load_draft(draft), self.engine.speculator.agree
            if len(source_ids) <= draft_model.max_prompt_tokens:
                sizes = draft_model.context, draft_model.vocab_size
                model_drafter = ModelDrafter(draft_model.engine, *sizes, owner, source, agree)
        ends = () if ignore_eos else self.eos_ids
        return Drafter(max_length, self.vocab_size, ends, source_ids, model_drafter, is_requested)

    def _device_sampling(
        self, sampler: Sampler | None, prompt: Prompt, count: int, ignore_eos: bool
    ) -> DeviceSampling | None:
        settings = sampler.device_settings() if sampler and self.engine.samples_on_device else None
        if settings is None:
            return None
        return DeviceSampling(settings, len(prompt) + count, stops_at_end=not ignore_eos)

    def _generate(
        self,
        ids: Prompt,
        source: EncoderInput | None,
        count: int,
        sampler: Sampler,
        penalties: Penalties,
        ignore_eos: bool,
        drafter: Drafter | None,
    ) -> Iterator[int]:
        """Yields up to `count` tokens."""
        sequence, token, ends = None, -1, frozenset() if ignore_eos else self.eos_ids
        sampling = self._device_sampling(
            sampler if penalties.is_neutral else None, ids, count, ignore_eos
        )
        try:
            for _ in range(count):
                # Only one generator has work at a time, so none waits for the batch to compile.
                with self.engine.lock:
                    if sequence is None:
                        sequence = self.engine.add(ids, None, sampling, source, drafter)
                    else:
                        sequence.append(token)
                    self.engine.run_until_ready(sequence)
                token = sequence.token if sampling else sampler(penalties(sequence.logits))
                token = self._agree_on_token(token)
                if token in ends:
                    return
                penalties.add(token)
                yield token
        finally:
            if sequence is not None:
                sequence.close()
