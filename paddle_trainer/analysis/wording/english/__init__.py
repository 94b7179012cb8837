"""The English catalogue: every sentence of a finding or of its advice, by key. `wording`'s docstring has the syntax.

A phrase that begins with a space or a comma fills an optional field of a sentence. A remedy's id is the name of its
first setting or, if it has none, its key in `ADVICE` up to the dot.
"""

from paddle_trainer.analysis.wording.english import budgets, calls, common, growth, peaks, post_mortems, waiting
from paddle_trainer.language import Template
from paddle_trainer.levers import LEVERS

CATALOGUE = dict(common.SENTENCES)
for _topic in (budgets, calls, growth, peaks, post_mortems, waiting):
    CATALOGUE |= _topic.SENTENCES
    CATALOGUE |= {f"advice.{key}": template for key, template in _topic.ADVICE.items()}


def english_template(key: str) -> Template:
    """Return a message's template. Each lever brings the sentence that advises it."""
    if key in CATALOGUE:
        return CATALOGUE[key]
    return {f"advice.lever.{lever.setting}": lever.advice for lever in LEVERS}[key]
