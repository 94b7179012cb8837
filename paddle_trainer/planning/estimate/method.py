"""Chooses what is measured, the model's class or a decoder by parts, and prepares the job for that."""

from collections.abc import Iterator
from dataclasses import replace

from paddle_trainer.installation import TITLES, installed_trainers
from paddle_trainer.language import tr
from paddle_trainer.layout import FLEET_MODEL, Layout
from paddle_trainer.levers import LEVERS
from paddle_trainer.planning.estimate.built import IgnoredKeyError, UnusableClassError
from paddle_trainer.planning.estimate.files import ConfigError, with_advice
from paddle_trainer.planning.estimate.job import Job
from paddle_trainer.planning.estimate.parts.description import DecoderParts, parts_of
from paddle_trainer.planning.estimate.parts.families import family_name
from paddle_trainer.planning.estimate.parts.keys import UnknownKeyError

_PLAINEST_FAMILY = "llama"


def why_not_by_class(job: Job) -> str | None:
    """Say why the class cannot be measured, if that is known without the seconds that importing it takes."""
    return _why_not_for_the_job(job) or _why_not_for_the_family(job)


def _why_not_for_the_job(job: Job) -> str | None:
    if job.by_parts:
        return tr("--by-parts asks for a decoder by parts.")
    if job.quantization:
        return tr("Quantized layers do not run on a CPU.")
    if job.expert_ranks > 1:
        return tr("Expert parallel does not run on a CPU.")
    if job.fused_loss:
        return tr("Its fused loss takes more tokens at a time than a small model has.")
    return None


def _why_not_for_the_family(job: Job) -> str | None:
    if job.config.family is None:
        return None
    if job.code.library == "paddlefleet":
        return tr("PaddleFormers builds this model with PaddleFleet, which needs a GPU.")
    if job.config.vision_parameters:
        return tr("Its class needs images.")
    if job.experts:
        return tr("Classes with experts are too slow to build, and most need a GPU.")
    if job.library not in installed_trainers()[:1]:
        return tr("{library} is not the library in use here.", library=TITLES[job.library])
    if job.code.library != job.library:
        return tr("{library} has no class for it.", library=TITLES[job.library])
    return None


def may_go_by_parts(job: Job, error: UnusableClassError) -> bool:
    """If a class ignores a key, only the config's `model_type` tells that the model is still of that family."""
    if isinstance(error, IgnoredKeyError):
        return job.config.family == family_name(str(job.config.values.get("model_type")))
    return job.config.family is not None


def with_unknown_key(job: Job, error: UnusableClassError) -> ConfigError:
    """Add to why the class cannot be measured the key, if there is one, that no known part accounts for."""
    if job.config.family is None and not isinstance(error, IgnoredKeyError):
        try:
            parts_of(replace(job, config=replace(job.config, family=_PLAINEST_FAMILY)))
        except UnknownKeyError as unknown:
            return ConfigError(with_advice(unknown.cause, error.cause))
        except ConfigError:  # it is no decoder, or has other names for its sizes
            pass
    return error


def for_its_class(job: Job) -> Job:
    """Give a class without a head its family's usual one."""
    from paddle_trainer.planning.estimate import upstream

    upstream.log_only_errors()
    config = job.config
    name = upstream.trainable_class(config.architecture)
    if config.architecture.endswith("Model") and "LMHead" not in config.architecture and name != config.architecture:
        note = tr(
            "{architecture} has no head, so this is for {name}. --architecture names another.",
            architecture=config.architecture,
            name=name,
        )
        config = config.with_notes(note)
    return replace(job, config=replace(config, architecture=name))


def for_its_parts(job: Job) -> Job:
    """Rule out the levers that would not work on the real model, and note what the decoder does not have."""
    parts = parts_of(job)
    if job.choice.block_chunk_size and parts.code.library != "paddlefleet":
        raise ConfigError(tr("block_chunk_size can be forecast only on a model's class, which cannot be measured here"))
    forbidden = [*job.forbidden, "block_chunk_size"]
    if parts.multi_token_layers:
        forbidden.append("loss_chunk_size")
    if parts.experts or job.config.vision_parameters:
        forbidden.append("micro_batch_size")
    config = job.config.with_notes(*_notes_on_parts(job, parts))
    job = replace(job, config=config, by_parts=True, forbidden=tuple(forbidden))
    if parts.code.library == "paddlefleet":
        return _as_paddlefleet_runs_it(job)
    return job


def _as_paddlefleet_runs_it(job: Job) -> Job:
    """It has flash attention wherever that can run, and the levers that rearrange work stand aside for offloading."""
    layout = Layout.read({FLEET_MODEL: True}, job.cards)
    aside = [lever.setting for lever in LEVERS if lever.stands_aside(layout)]
    asked = [setting for setting in aside if setting in job.choice]
    if asked:
        note = tr("On PaddleFleet's models, offload_activations takes the place of {settings:and}.", settings=asked)
        choice = job.choice.with_values(**dict.fromkeys(asked), offload_activations=True)
        job = replace(job, choice=choice, config=job.config.with_notes(note))
    return replace(job, flash_attention=job.is_half and job.device != "cpu", forbidden=(*job.forbidden, *aside))


def _notes_on_parts(job: Job, parts: DecoderParts) -> Iterator[str]:
    if parts.code.library == "paddlefleet":
        yield tr("The parts keep the tensors that PaddleFleet's source does. No real run of it has checked them.")
    else:
        yield tr(
            "The parts keep the tensors that {library} does. A GPU kernel's are calculated.",
            library=TITLES[parts.code.library],
        )
    if job.config.architecture.endswith("Model"):
        yield tr(
            "{architecture} has no head, so this is for a causal language model. --architecture names another.",
            architecture=job.config.architecture,
        )
    if job.config.vision_parameters:
        yield _note_on_vision(job)
    if parts.multi_token_layers:
        yield (
            tr(
                'The multi-token layers train too, as "num_nextn_predict_layers" says. paddleformers-cli leaves '
                "them out unless the job's YAML sets that key."
            )
        )


def _note_on_vision(job: Job) -> str:
    if job.trains_vision:
        return tr(
            "The peak is the text model's, with the vision tower's weights, gradients and state. Left out are its "
            "activations and the images. Count an image's tokens in the length."
        )
    return tr(
        "The peak is the text model's, with the vision tower's frozen weights. Left out are its activations, the "
        "images, and its gradients and state if it trains. Count an image's tokens in the length."
    )
