"""Answers for a job: its peak on the fullest card, whether that fits a budget, and the layouts that do."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import paddle
from msgspec.structs import asdict

from paddle_trainer.compat.errors import is_out_of_memory
from paddle_trainer.compat.half_on_cpu import half_precision
from paddle_trainer.compat.stand_ins import fused_kernels, recompute_on_cpu
from paddle_trainer.fitting.choice import Choice
from paddle_trainer.planning import PlanningError, in_brief
from paddle_trainer.planning.chooser import CHUNKS, Chooser, Menu
from paddle_trainer.planning.estimate import upstream
from paddle_trainer.planning.estimate.config import ConfigError, sizes_of
from paddle_trainer.planning.estimate.job import Job
from paddle_trainer.planning.estimate.ranks import Rank, RankPass, fullest_ranks, marked, stage_blocks, steady_of
from paddle_trainer.planning.estimate.skeleton import Skeleton, make_skeleton
from paddle_trainer.planning.estimate.tape import mark
from paddle_trainer.planning.estimate.twin import Twin, probe_twins
from paddle_trainer.planning.forecast import Forecast, Shape
from paddle_trainer.planning.margin import Room, measure_room, room_on_any_card
from paddle_trainer.planning.steady import BATCHES_HELD, Steady, clip_copies_gradients
from paddle_trainer.units import parse_budget

Answer = dict[str, Any]  # as `--json` prints it
Progress = Callable[[str], object]

_LAYOUTS_LISTED = 3
_BYTES_OF_A_TOKEN = 16  # its id and its label
# Switches of a config, and the kernels that stand in for what they turn on.
_FUSED = {
    "use_flash_attention": {"scaled_dot_product_attention", "flash_attention", "flashmask_attention"},
    "use_fused_rms_norm": {"rms_norm_fused"},
    "fuse_rms_norm": {"fused_rms_norm_ext"},
    "use_fused_rope": {"fused_rotary_position_embedding"},
    "apply_rope_fusion": {"fused_rotary_position_embedding"},
}
# Those with no stand-in are turned off. These hold the same tensors either way,
_SAME_UNFUSED = ("use_fused_linear", "fused_linear", "use_fast_layer_norm")
# and these hold fewer when they are on.
_MORE_UNFUSED = (
    *("use_fused_linear_cross_entropy", "use_fused_head_and_loss_fn"),
    *("use_fused_dropout_add", "fused_softmax_with_triangular"),
)
_NO_LOSS = "The model returns no loss. Your criterion is counted as a cross-entropy on logits for words, or as nothing."


class _Card(NamedTuple):
    rank: Rank
    forecast: Forecast


def estimate(job: Job, budget: str | None, progress: Progress, *, finds_layout: bool = False) -> Answer:
    """With `finds_layout`, the answer is for the simplest layout that fits, or else for the nearest miss."""
    upstream.quieten()
    is_of_this_machine = job.device == "cpu" or (budget is not None and parse_budget(budget).is_share)
    room = measure_room() if is_of_this_machine else room_on_any_card()
    limit = None if budget is None else room.resolve(budget)
    job, notes, is_bound = _runnable(replace(job, device="cpu" if room.device == "cpu" else "gpu"))
    if refusal := job.refusal():
        raise PlanningError(refusal)
    with _as_on_its_device(job) as kernels:
        estimator = _Estimator(room, progress)
        _check_length(job, estimator.skeleton(replace(job, tensor_parallel=1)))
        layouts = None
        if finds_layout and limit is not None:
            job, layouts = estimator.find_layouts(job, limit)
        answer = estimator.answer(job, limit, is_bound=is_bound)
    if not answer["missing"]:
        notes += _notes_on_kernels(job, kernels)
    answer["notes"] = [*notes, *answer["notes"]]
    return answer if layouts is None else answer | {"layouts": layouts}


def _runnable(job: Job) -> tuple[Job, list[str], bool]:
    """The job as it can be probed, a note for each change, and whether its activations are then an upper bound."""
    config, values = job.config, dict(job.config.values)
    notes, name = list(config.notes), upstream.trainable_class(config.architecture)
    if config.architecture.endswith("Model") and "LMHead" not in config.architecture and name != config.architecture:
        notes.append(f"{config.architecture} has no head, so this is for {name}. --architecture names another.")
    if config.dtype in ("float16", "bfloat16") and not job.is_half:
        notes.append(f"The weights were saved in {config.dtype}. To train in that, add --precision {config.dtype}.")
    for key in (key for key in (*_FUSED, *_SAME_UNFUSED, *_MORE_UNFUSED) if values.get(key)):
        if key in _FUSED and job.device == "cpu":
            notes.append(f'"{key}" changes nothing on a CPU.')
        elif key == "use_flash_attention" and not job.is_half:
            notes.append(f'"{key}" changes nothing in float32.')
        elif key in _FUSED:
            continue
        else:
            notes.append(f'"{key}" is left out, which {"overstates" if key in _MORE_UNFUSED else "keeps"} the peak.')
        values[key] = False
    if job.device == "cpu":  # PaddleFormers has some on by default
        values |= dict.fromkeys(_FUSED, False)
    is_bound = any(config.values.get(key) for key in _MORE_UNFUSED)
    job = replace(job, flash_attention=job.flash_attention or bool(values.get("use_flash_attention")))
    return replace(job, config=replace(config, values=values, architecture=name)), notes, is_bound


def _notes_on_kernels(job: Job, used: set[str]) -> Iterator[str]:
    switches = job.config.values | {"use_flash_attention": job.flash_attention}
    for key, kernels in _FUSED.items():
        if switches.get(key) and not kernels & used:
            yield f'"{key}" changes nothing in {job.config.architecture}.'
    if used:
        yield f"The tensors of these GPU kernels are calculated: {', '.join(sorted(used))}."


@contextlib.contextmanager
def _as_on_its_device(job: Job) -> Iterator[set[str]]:
    """Twins run on the CPU, whatever this machine has. It gives the names of the fused kernels that they call."""
    used: set[str] = set()
    with contextlib.ExitStack() as stack:
        stack.callback(paddle.set_device, paddle.get_device())
        paddle.set_device("cpu")
        if job.is_half:
            stack.enter_context(half_precision(job.precision, job.amp_level, mark))
        if job.device != "cpu":
            stack.enter_context(fused_kernels(used))
            stack.enter_context(recompute_on_cpu())
        yield used


def _check_length(job: Job, skeleton: Skeleton) -> None:
    known = skeleton.sizes | job.config.values
    most = known.get("max_position_embeddings") or known.get("n_positions")
    if most and job.seq_len > most and not known.get("rope_scaling"):
        raise ConfigError(f"it allows {most:,} positions, and --seq-len is {job.seq_len:,}")


def _loaded(rank: Rank, forecast: Forecast) -> int:
    return sum(weight.bytes for weight in rank.weights.values()) + forecast.steady.other


def _choice(job: Job) -> Choice:
    return Choice(job.micro_batch_size, job.loss_chunk_size, job.recompute_layers)


class _NoTwinError(PlanningError):
    """The weights are known, and the pass is not."""


class _Estimator:
    """For jobs that differ only in their layouts and levers, which share skeletons and twins where they can."""

    def __init__(self, room: Room, progress: Progress) -> None:
        self._room, self._progress = room, progress
        self._skeletons: dict[int, Skeleton] = {}
        self._twins: dict[object, Twin | _NoTwinError] = {}
        self._passed_over: dict[str, None] = {}
        self._known_cards: dict[str, list[_Card]] = {}
        self._clip_copies = clip_copies_gradients(paddle.nn.ClipGradByGlobalNorm(1.0))  # a trainer's default

    def skeleton(self, job: Job) -> Skeleton:
        if job.tensor_parallel not in self._skeletons:
            self._progress("Counting parameters")
            try:
                self._skeletons[job.tensor_parallel] = make_skeleton(job)
            except (ConfigError, PlanningError):
                raise
            except Exception as error:  # a model can reject its configuration in any way
                raise ConfigError(f"{job.config.architecture} cannot train with it ({in_brief(error)})") from error
        return self._skeletons[job.tensor_parallel]

    def answer(self, job: Job, limit: int | None, *, is_bound: bool) -> Answer:
        whole = self.skeleton(replace(job, tensor_parallel=1))
        answer = {
            "architecture": job.config.architecture,
            "layers": job.config.depth,
            "parameters": whole.parameters,
            **{name: getattr(job, name) for name in ("batch_size", "seq_len", "recompute", "optimizer", "precision")},
            "lora_rank": job.lora,
            "device": job.device,
            "cards": job.cards,
            "arguments": job.arguments,
            "calculated": ["parameters", "gradients", "optimizer", "inputs"],
            "upper_bounds": ["activations", "temporaries"] if is_bound else [],
        }
        steady = self._least_steady(job)
        try:
            answer |= self._with_twins(job, limit)
        except _NoTwinError as error:
            answer |= _without_twins(steady, str(error))
        if limit is not None:
            least = self._least(job)
            fits = answer.get("fits") or (False if least > limit or not (is_bound or answer["missing"]) else None)
            answer |= {"budget_bytes": limit, "fits": fits, "largest_batch_size": answer.get("largest_batch_size")}
        return answer | {"notes": [*whole.notes, *answer["notes"], *self._passed_over]}

    def _with_twins(self, job: Job, limit: int | None) -> Answer:
        twin, choice, cards = self._twin(job), _choice(job), self._cards(job)
        rank, forecast = cards[0]
        peak, margin = forecast.peak(choice), forecast.margin(choice)
        notes = [] if twin.own_loss else [_NO_LOSS]
        if job.pipeline_parallel > 1:
            notes.append(f"The fullest GPU has stage {rank.stage} of the pipeline.")
        if job.sharding == "stage3" and peak - forecast.breakdown(choice).inputs <= _loaded(rank, forecast):
            notes.append("The peak comes before training: each GPU builds the whole model, and then shards it.")
        answer = {
            "measured": {"device": "cpu", "precision": job.precision, "layers": twin.depths, "error": twin.error},
            "peak_bytes": peak,
            "breakdown": asdict(forecast.breakdown(choice)),
            "margin_bytes": margin,
            "margin": self._room.describe(margin),
            "missing": [],
            "notes": notes,
        }
        if sizes_of(self.skeleton(job).sizes, "experts"):
            answer["worst_routing_peak_bytes"] = max(peak, self._cards(job, evenly=False)[0].forecast.peak(choice))
        if limit is not None:
            whole_batches = replace(choice, micro_batch_size=None)
            largest = min(card.forecast.largest_batch(limit, whole_batches) for card in cards)
            answer |= {"fits": self._needed(job) <= limit, "largest_batch_size": largest, "fit": None}
            if not answer["fits"] and (fitted := self._with_levers(job, limit)):
                answer["fit"] = self._offer(fitted)
        return answer

    def _with_levers(self, job: Job, limit: int) -> Job | None:
        """As `plan.fit` chooses. The choice is checked on every card, since it may change which one is the fullest."""
        if job.pipeline_parallel > 1 or self._least(job) > limit:
            return None
        self._progress("Trying micro-batches, loss chunks and recompute")
        skeleton, twin = self.skeleton(job), self._twin(job)
        chunks = [None, *CHUNKS * (skeleton.has_word_logits and twin.own_loss)]
        counts = range(job.recompute_layers, (job.recompute_layers or len(twin.segments) * (not job.recompute)) + 1)
        rows = min(job.micro_batch_size or job.batch_size, job.batch_size)
        menu = Menu(rows, [job.loss_chunk_size] if job.loss_chunk_size else chunks, counts, bool(job.micro_batch_size))
        chooser, room = Chooser(self._cards(job)[0].forecast, skeleton.pace, menu), limit
        while fit := chooser.fastest(room):
            size = fit.micro_batch_size if fit.micro_batch_size != job.batch_size else None
            fitted = replace(
                job, micro_batch_size=size, loss_chunk_size=fit.loss_chunk_size, recompute_layers=fit.recompute_layers
            )
            if (excess := self._needed(fitted) - limit) <= 0:
                return fitted
            room = fit.peak + fit.margin - excess
        return None

    def _offer(self, job: Job) -> Answer:
        peak = self._cards(job)[0].forecast.peak(_choice(job))
        return {"arguments": job.arguments, "peak_bytes": peak, "margin_bytes": self._needed(job) - peak}

    def find_layouts(self, job: Job, limit: int) -> tuple[Job, list[Answer]]:
        """The job to answer for, and the first few layouts that fit. One that needs recompute is listed with it."""
        layouts = [each for each in job.layouts() if self._is_possible(each)]
        fitting = list(itertools.islice(filter(None, map(partial(self._fitted, limit), layouts)), _LAYOUTS_LISTED))
        chosen = fitting[0] if fitting else min(layouts, key=self._least)
        return chosen, list(map(self._offer, fitting))

    def _fitted(self, limit: int, job: Job) -> Job | None:
        recomputed = replace(job, recompute=True)
        if self._least(job) > limit or (with_recompute := self._fits(recomputed, limit)) is False:
            return None
        return job if self._fits(job, limit) else recomputed if with_recompute else None

    def _fits(self, job: Job, limit: int) -> bool | None:
        try:
            return self._cards(job)[0].forecast.peak(_choice(job)) <= limit and self._needed(job) <= limit
        except (ConfigError, _NoTwinError) as error:  # it has no recompute, or no twin runs in this layout
            self._passed_over[f"Some layouts were passed over: {str(error).rstrip('.')}."] = None
            return None

    def _needed(self, job: Job) -> int:
        return max(each.peak(_choice(job)) + each.margin(_choice(job)) for _, each in self._cards(job))

    def _is_possible(self, job: Job) -> bool:
        with contextlib.suppress(ConfigError):  # some other width does not split
            return not self._split_refusal(job) and bool(self.skeleton(job))
        return False

    def _split_refusal(self, job: Job) -> str | None:
        name, whole = job.config.architecture, self.skeleton(replace(job, tensor_parallel=1))
        if job.tensor_parallel > 1:
            if not whole.has_tensor_parallel:
                return f"{name} has no tensor parallel."
            for role in ("heads", "key-value heads"):
                if any(heads % job.tensor_parallel for heads in sizes_of(whole.sizes, role)):
                    return f"Its {sizes_of(whole.sizes, role)[0]} {role} do not split among {job.tensor_parallel} GPUs."
        if job.pipeline_parallel > 1:
            if not upstream.has_pipeline_class(name) or len(whole.kinds) != 1:
                return f"A pipeline needs the class {name}Pipe, and there is none."
            if job.config.depth % job.pipeline_parallel:
                return f"Its {job.config.depth} layers do not split evenly into {job.pipeline_parallel} stages."
        return None

    def _least(self, job: Job) -> int:
        steady = self._least_steady(job)
        return steady.total + steady.optimizer_scratch + self._room.overhead

    def _least_steady(self, job: Job) -> Steady:
        """Needs no twin. A pipeline's fullest stage has at least an even share."""
        if refusal := self._split_refusal(job):
            raise PlanningError(refusal)
        rank = fullest_ranks(job, 0, self.skeleton(job).weights)[0]
        steady = steady_of(job, rank, 0, clip_copies=self._clip_copies)
        return Steady(*(size // job.pipeline_parallel for size in steady))

    def _cards(self, job: Job, *, evenly: bool = True) -> list[_Card]:
        """Those that may be the fullest, and that one first."""
        if (key := repr((job.arguments, evenly))) not in self._known_cards:
            cards = self._candidates(job, evenly)
            self._known_cards[key] = sorted(cards, key=lambda card: -card.forecast.peak(_choice(job)))
        return self._known_cards[key]

    def _candidates(self, job: Job, evenly: bool) -> Iterator[_Card]:
        twin = self._twin(job, evenly=evenly)
        # An expert that one batch leaves out has a gradient from another.
        reached = marked(self._twin(job).segments, range(len(twin.segments)), "gradient")
        weights = {part: each._replace(is_trained=part in reached) for part, each in self.skeleton(job).weights.items()}
        for stage in {0, job.pipeline_parallel - 1}:
            blocks = stage_blocks(job, stage, len(twin.segments))
            used = marked(twin.segments, blocks, "use", "gradient") if job.pipeline_parallel > 1 else weights
            own = {part: each for part, each in weights.items() if part in used or part.block in blocks}
            buffers = sum(size.at(twin.dimensions) for block in blocks for size in twin.segments[block].buffers)
            for rank in fullest_ranks(job, stage, own):
                steady = steady_of(job, rank, buffers, clip_copies=self._clip_copies)
                yield _Card(rank, self._forecast(job, rank, steady, evenly))

    def _forecast(self, job: Job, rank: Rank, steady: Steady, evenly: bool) -> Forecast:
        passes: dict[tuple[bool, int], RankPass] = {}

        def pass_of(choice: Choice) -> RankPass:
            chunk, count = choice.loss_chunk_size, choice.recompute_layers
            if (kind := (bool(chunk), count)) not in passes:
                chosen = replace(job, loss_chunk_size=chunk, recompute_layers=count)
                passes[kind] = RankPass(chosen, rank, self._twin(chosen, evenly=evenly))
            return passes[kind].in_chunks_of(chunk or 0)

        held = BATCHES_HELD[job.device] + (job.accumulation - 1 if job.pipeline_parallel > 1 else 0)
        return Forecast(
            shape=Shape(job.batch_size, job.seq_len),
            steady=steady,
            room=self._room,
            passes=pass_of,
            input_bytes=lambda shape: held * _BYTES_OF_A_TOKEN * shape.rows * shape.length,
        )

    def _twin(self, job: Job, *, evenly: bool = True) -> Twin:
        """One twin serves every size of chunk. The first `recompute_layers` blocks come from one that recomputes."""
        twin = self._probed(replace(job, recompute_layers=0), evenly)
        if job.recompute_layers and not job.recompute:
            if job.recompute_layers > len(twin.segments):
                raise ConfigError(f"it has {len(twin.segments)} layers to recompute, not {job.recompute_layers}")
            other, count = self._probed(job, evenly), job.recompute_layers
            segments = [*other.segments[:count], *twin.segments[count:]]
            twin = replace(twin, segments=segments, error=max(twin.error, other.error))
        return twin

    def _probed(self, job: Job, evenly: bool) -> Twin:
        key = job.tensor_parallel, job.recompute, bool(job.recompute_layers), bool(job.loss_chunk_size), evenly
        if key not in self._twins:
            self._progress("Probing narrow twins")
            self._twins[key] = _twin_or_why_not(job, self.skeleton(job), evenly)
        if isinstance(twin := self._twins[key], _NoTwinError):
            raise twin
        if job.recompute and not twin.reruns_layers:
            plain = self._probed(replace(job, recompute=False), evenly)
            if len(plain.segments[-1].backward) == len(twin.segments[-1].backward):
                raise ConfigError(f"recompute changes nothing in {job.config.architecture} as it is configured")
        return twin


def _twin_or_why_not(job: Job, skeleton: Skeleton, evenly: bool) -> Twin | _NoTwinError:
    try:
        return probe_twins(job, skeleton, evenly=evenly)
    except ConfigError:
        raise
    except PlanningError as error:
        return _NoTwinError(str(error))
    except Exception as error:  # a model can fail in any way
        cause = "Its twins ran out of memory" if is_out_of_memory(error) else "No narrow twin of it runs here"
        return _NoTwinError(f"{cause} ({in_brief(error)}).")


def _without_twins(steady: Steady, why: str) -> Answer:
    return {
        **dict.fromkeys(("measured", "peak_bytes", "margin_bytes", "margin")),
        "breakdown": {"parameters": steady.parameters, "gradients": steady.gradients, "optimizer": steady.optimizer},
        "missing": ["activations", "temporaries", "inputs", "other"],
        "why_missing": why,
        "notes": [],
    }
