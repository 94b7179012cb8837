"""Each private name of Paddle's is taken away in turn, from the first job that looks it up.

Paddle needs these names itself, so they cannot be deleted. Our own spelling is changed instead, as after a renaming.
"""

import importlib
import pkgutil
import re

import numpy as np
import paddle
import pytest

from paddle_trainer import compat
from paddle_trainer.analysis.summary import summarize
from paddle_trainer.compat import private
from paddle_trainer.log import FeatureOffError
from tests.fitting.cases import messages
from tests.session import loops
from tests.support import models
from tests.support.training import make_trainer

STEPS = 3
PUBLIC = re.compile(r"paddle(\.nn|\.nn\.functional|\.tensor)?:(Tensor\.)?([a-z]\w*|__\w+__)")  # operators, and so on


def declarations():
    for module in pkgutil.iter_modules(compat.__path__):
        importlib.import_module(f"{compat.__name__}.{module.name}")
    return private.declared


def own_loop(folder):
    from paddle_trainer import Tracer

    paddle.seed(0)
    with Tracer(folder / "trace"):
        model = models.Mlp()
        optimizer = loops.adam(model)
        for batch in paddle.io.DataLoader(models.mlp_rows(4 * STEPS), batch_size=4, collate_fn=models.collate):
            loops.update(optimizer, model(**batch)[0])
    return model


def traced_trainer(folder):
    trainer = make_trainer(folder, max_steps=STEPS)
    trainer.train()
    return trainer.model


def fitted(**arguments):
    def job(folder):
        trainer = make_trainer(
            folder, models.llama(), models.causal_rows(), max_steps=1, skip_memory_metrics=True, **arguments
        )
        trainer.train()
        return trainer.model

    return job


TRACING = {"a loop": own_loop, "a trainer": traced_trainer}
FITTING = {
    "recompute_layers": fitted(recompute_layers=1),
    "offload_activations": fitted(offload_activations=True),
    "loss_chunk_size": fitted(loss_chunk_size=8),
    "micro_batch_size": fitted(micro_batch_size=2),
    "memory_budget": fitted(memory_budget="100GiB"),
}
JOBS = TRACING | FITTING


def run_and_list_names(job, folder):
    """The job's weights, and the path and feature of each name that it has found."""
    attributes = set()
    read = private.PrivateAttribute.of
    private.PrivateAttribute.of = lambda self, instance: (attributes.add(self), read(self, instance))[1]
    weights = models.weights(JOBS[job](folder))
    return weights, {
        (each.path, str(each.feature)) for each in declarations() if each in attributes or "value" in vars(each)
    }


def run_without(name, job, folder):
    """The job's weights, or None if it was refused, and all that it has said."""
    for each in declarations():
        if (each.path, str(each.feature)) == name:
            each.path += "_renamed"
    said = messages()
    try:
        return models.weights(JOBS[job](folder)), " ".join(said)
    except Exception as error:
        return None, f"{error} {error.__cause__}"


def names_by_job(isolated, folder, jobs, checked):
    for job in jobs:
        expected, names = isolated(run_and_list_names, job, folder / job)
        for number, name in enumerate(sorted(names - checked)):
            checked.add(name)
            yield job, name, expected, folder / f"{job} {number}"


def assert_same_weights(found, expected, name):
    for key, weight in expected.items():
        np.testing.assert_allclose(found[key], weight, atol=1e-5, err_msg=str(name))


def test_tracing_goes_on_without_any_one_name(isolated, tmp_path):
    checked, named = set(), 0
    for job, name, expected, folder in names_by_job(isolated, tmp_path, TRACING, checked):
        found, said = isolated(run_without, name, job, folder)
        assert found is not None, (name, said)
        assert_same_weights(found, expected, name)
        assert summarize(folder / "trace").steps.count == STEPS, name
        assert said.count(" is off: ") <= 1, (name, said)
        named += f"{name[1]} is off".lower() in said.lower()
    assert len(checked) > 15 and named > len(checked) / 2  # the rest are those that some versions do without


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_lever_refuses_by_name_or_gives_the_same_weights_without_any_one_name(isolated, tmp_path):
    checked, refused = set(), 0
    for job, name, expected, folder in names_by_job(isolated, tmp_path, FITTING, checked):
        if PUBLIC.fullmatch(name[0]):
            continue
        found, said = isolated(run_without, name, job, folder)
        if found is None:
            refused += 1
            assert f"{name[1]} is off".lower() in said.lower(), (name, said)
        else:
            assert_same_weights(found, expected, name)
    assert len(checked) > 50 and refused > 10


def lose_each_name():
    said = []
    for each in declarations():
        each.path += "_renamed"
        with pytest.raises(FeatureOffError) as raised:
            each.of(object()) if isinstance(each, private.PrivateAttribute) else each.value
        said.append((str(each.feature), str(raised.value)))
    return said


def test_no_name_is_looked_up_on_import_and_the_loss_of_each_names_its_feature(isolated_before_import):
    said = isolated_before_import(lose_each_name)
    assert len(said) > 100
    assert all(message.lower().startswith(f"{feature} is off".lower()) for feature, message in said)
