"""The size of the model protocol, and the defaults that a user's model gets from it."""

import pickle
from dataclasses import FrozenInstanceError, dataclass

import numpy as np
import pytest
from numpy.testing import assert_allclose

import knn_xp as kx
from knn_xp.backend import Context
from knn_xp.models import Estimate, Fit, Model, ModelTags, Training, Workload


@dataclass(frozen=True)
class Mean(Model):
    factor: tuple = (1.0,)
    parameter = "factor"

    def train(self, data, ctx):
        return MeanFit(self, data)


class MeanFit(Fit):
    def estimate(self, queries, ctx):
        means = np.average(self.data.y[..., 0], axis=1, weights=self.data.weights)
        return Estimate(means[:, None, None, None] + np.zeros((1, queries.shape[1], 1, 1)))


@dataclass(frozen=True)
class FlaggedMean(Mean):
    takes_weights = True
    takes_sparse = True
    ignores_origin = True

    @property
    def takes_nan(self):
        return True


def list_public_members(value):
    return [name for name in dir(value) if not name.startswith("_")]


def test_model_and_fit_have_at_most_30_public_members():
    fit = MeanFit(Mean(), None)
    members = list_public_members(Model) + list_public_members(fit)
    assert {"train", "estimate", "model", "data"} <= set(members)
    assert len(members) <= 30, members


def test_default_tags_read_the_documented_flags():
    assert Mean().tags == ModelTags()
    assert FlaggedMean().tags == ModelTags(
        takes_weights=True, takes_sparse=True, takes_nan=True, ignores_origin=True
    )
    with pytest.raises(FrozenInstanceError):
        Mean().tags.takes_nan = True


def test_documented_flags_decide_which_inputs_a_model_takes():
    X = [[0.0], [np.nan], [2.0]]
    y = [1.0, 2.0, 6.0]
    predictions = FlaggedMean().predict(X, y, [[0.0]], sample_weight=[1, 1, 0])
    assert_allclose(predictions, [[1.5]])
    with pytest.raises(ValueError, match="takes no sample_weight"):
        Mean().fit([0.0, 1.0, 2.0], y, sample_weight=[1, 1, 0])
    with pytest.raises(ValueError, match="NaN"):
        Mean().fit(X, y)


@pytest.mark.parametrize("model", [Mean(), kx.KNN(), kx.Polynomial(2)], ids=repr)
def test_pickles_hold_no_tags(model):
    expected = model.tags
    stored = pickle.dumps(model)
    assert b"tags" not in stored
    assert pickle.loads(stored).tags == expected


def test_a_changed_copy_computes_its_own_tags():
    model = kx.KNN()
    assert not model.tags.needs_seeds
    assert model._replace(vote_ties="random").tags.needs_seeds


@pytest.mark.parametrize("operation", ["predict", "study_sums", "resample"])
def test_the_default_plan_trains_and_estimates(operation):
    data = Training(np.zeros((2, 10, 3)), np.zeros((2, 10, 1)))
    plan = Mean().select_plan(Workload.from_data(operation, data), Context.of())
    assert plan.name == "default"
    assert plan.cost == Mean().footprint(10, 3, 1)
    assert (plan.kernel_names, plan.compute_sums, plan.share_search) == ((), None, None)
