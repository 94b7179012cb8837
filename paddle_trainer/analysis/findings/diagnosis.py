"""What a rule yields, which is data, and the one last step that puts it into words."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from paddle_trainer.analysis.figures import Evidence, Finding, Remedy, Severity
from paddle_trainer.analysis.wording import Message, say, say_all
from paddle_trainer.analysis.wording.settings import ProgramKind, SettingName, Value
from paddle_trainer.levers.pricing import Saving
from paddle_trainer.spelling import yaml_value

SettingValues = Mapping[str, Value]  # by the names that our Trainer has for them
EvidenceByName = Mapping[str, Evidence | None]
_NO_SAVING = Saving(0)


@dataclass(frozen=True)
class Advice:
    """One thing to change."""

    key: str  # of its sentence in the catalogue
    settings: SettingValues = field(default_factory=dict)  # none if it is a change of code
    saving: Saving = _NO_SAVING  # off the tensor peak
    figures: Mapping[str, object] = field(default_factory=dict)  # any others that its sentence gives
    also_set: SettingValues = field(default_factory=dict)  # needed with it, and given in a sentence of their own
    by_setting: "Advice | None" = None  # takes its place in a program that has those settings

    @property
    def kind(self) -> str:
        """What it shares with advice that differs only in its words."""
        return self.key.partition(".")[0]


@dataclass(frozen=True)
class Diagnosis:
    """What a rule has found. Sentences and evidence that are None are left out."""

    id: str
    severity: Severity
    sentences: Sequence[Message | str | None]
    advice: Sequence[Advice]
    evidence: EvidenceByName
    rank: int | None = None


def word_finding(diagnosis: Diagnosis, program: ProgramKind) -> Finding:
    """Put a diagnosis into words, with only the advice that this kind of program can follow."""
    remedies = []
    prerequisites = []
    for general in diagnosis.advice:
        advice = _most_exact(general, program)
        key = program.advice.get(advice.key, program.kinds.get(advice.kind, advice.key))
        settings = [*advice.settings, *advice.also_set]
        if key is not None and all(setting in program.settings for setting in settings):
            remedies.append(_word_remedy(advice, key, program))
            prerequisites += [program.settings[setting].requires for setting in settings]
    for key in dict.fromkeys(filter(None, prerequisites)):
        remedies.append(_word_remedy(Advice(key), key, program))
    remedies = list({remedy.text: remedy for remedy in remedies}.values())  # several may have come to the same words
    return Finding(
        id=diagnosis.id,
        severity=diagnosis.severity,
        message=say_all(diagnosis.sentences),
        advice=say_all([remedy.text for remedy in remedies]),
        remedies=remedies,
        rank=diagnosis.rank,
        evidence={name: value for name, value in diagnosis.evidence.items() if value is not None},
    )


def _most_exact(advice: Advice, program: ProgramKind) -> Advice:
    exact = advice.by_setting
    if exact and exact.settings.keys() <= program.settings.keys():
        return replace(exact, saving=advice.saving)
    return advice


def _word_remedy(advice: Advice, key: str, program: ProgramKind) -> Remedy:
    """Make a remedy's text from its settings, so that what a program applies is what a person reads."""
    saves_bytes, saving = advice.saving.stated, None
    if saves_bytes:
        saving = Message("saving", size=saves_bytes)
    settings = _settings_phrase(advice.settings, program)
    text = say(Message(f"advice.{key}", settings=settings, saving=saving, **advice.figures))
    if advice.also_set:
        text = say_all([text, Message("also_set", settings=_settings_phrase(advice.also_set, program))])
    names = [program.settings[setting].name for setting in advice.settings]
    keys: dict[str, Value] = {}
    for setting, value in {**advice.settings, **advice.also_set}.items():
        keys |= program.settings[setting].keys_for(value)
    return Remedy(id=next(iter(names), key.partition(".")[0]), text=text, settings=keys, saves_bytes=saves_bytes)


def _settings_phrase(settings: SettingValues, program: ProgramKind) -> Message | None:
    """Keys that go into one option or one call are shown together."""
    shared: dict[str, list[Message]] = {}
    phrases = []
    for setting, value in settings.items():
        named = program.settings[setting]
        if named.within is None:
            phrases += _key_phrases(named, value)
        else:
            shared.setdefault(named.within, []).extend(_key_phrases(named, value))
    phrases += [Message(within, keys=keys) for within, keys in shared.items()]
    if len(phrases) > 1:
        return Message("settings", first=phrases[0], rest=phrases[1:])
    return next(iter(phrases), None)


def _key_phrases(named: SettingName, value: Value) -> list[Message]:
    phrases = []
    for name, own_value in named.keys_for(value).items():
        phrases.append(Message(named.form, name=name, value=_literal(own_value, named)))
    return phrases


def _literal(value: Value, named: SettingName) -> Value:
    if named.form == "setting.in_yaml":
        return yaml_value(value)
    if isinstance(value, str | list):
        return json.dumps(value)
    return value
