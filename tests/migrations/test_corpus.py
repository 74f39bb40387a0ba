"""Whatever a release stored opens and gives the same answers, and new pickles name no internals."""

import copy
import functools
import io
import pickle
import warnings

import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import InconsistentVersionWarning

import knn_xp as kx
from tests.migrations import corpus
from tests.oracles import DATA

CORPORA = {path.stem.partition("-")[2]: path for path in sorted(DATA.glob("v*/corpus-*.xz"))}
CHECKPOINTS = {path.stem.partition("-")[2]: path for path in DATA.glob("v*/checkpoints-*.xz")}
GROUPS = ["model", "fit", "lstsq", "index", "unfitted", "estimator", "problem", "result", "record"]

# These stored answers were wrong, and a fit that is trained again does not repeat them.
CORRECTED_CASES = {
    # Degree 2 spent two parameters on a column that is constant but for its last bit.
    "fit/Polynomial/few ulps": ["0.1", "0.2", "0.3", "0.4"],
    # Version 0.1 rounded integers above 2**53, lost rank beside a huge value, and standardised
    # that constant column.
    "fit/Polynomial/large integers": ["0.1"],
    "fit/Polynomial/huge fill code": ["0.1"],
    "index//large integers": ["0.1"],
    "estimator/KNeighborsRegressor scale/few ulps": ["0.1"],
    "fit/KNN scale/few ulps": ["0.1"],
}


def is_superseded(release, name, question):
    """Version 0.2 changed kNN's default `ties`, and so its labels, and made its trace exact."""
    is_knn = "KNN" in name or name == "model/user's subclass"
    return release == "0.1" and is_knn and question in ("label", "effective_parameters")


def assert_same_answer(actual, expected, context):
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_same_answer(actual[key], value, f"{context}, {key}")
    elif isinstance(expected, list):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_same_answer(actual_item, expected_item, context)
    elif expected.dtype.kind == "f":
        # Fill codes make a fit ill-conditioned, so that it shows any change in rounding.
        rtol = 1e-4 if "fill code" in context else 1e-9 if expected.dtype == float else 1e-6
        assert_allclose(actual, expected, rtol=rtol, atol=1e-11, err_msg=context, strict=True)
    else:
        assert_array_equal(actual, expected, err_msg=context)


class RecordingUnpickler(pickle.Unpickler):
    """Records the globals of knn_xp that a pickle names."""

    def __init__(self, stored):
        super().__init__(io.BytesIO(stored))
        self.library_globals = set()

    def find_class(self, module, name):
        if module.startswith("knn_xp"):
            self.library_globals.add(f"{module}.{name}")
        return super().find_class(module, name)


def round_trip(original):
    unpickler = RecordingUnpickler(pickle.dumps(original))
    restored = unpickler.load()
    assert unpickler.library_globals <= {"knn_xp._restore"}, type(original)
    return restored


@functools.cache
def read_corpus(release):
    return corpus.read_corpus(CORPORA[release])


@pytest.mark.default_cases(1)
@pytest.mark.parametrize("group", GROUPS)
@pytest.mark.parametrize("release", CORPORA)
def test_a_stored_object_answers_as_it_did(release, group):
    cases = {name: case for name, case in read_corpus(release).items() if name.startswith(group)}
    assert cases
    for name, case in cases.items():
        assert case["answers"], name
        # scikit-learn warns of its own estimators from another of its versions.
        with warnings.catch_warnings(action="ignore", category=InconsistentVersionWarning):
            loaded = [pickle.loads(stored) for stored in case["pickles"]]
        for restored in (*loaded, round_trip(loaded[-1])):
            for question, expected in case["answers"].items():
                actual = corpus.compute_answer(restored, case["queries"], question)
                is_corrected = release in CORRECTED_CASES.get(name, ())
                if not (is_corrected or is_superseded(release, name, question)):
                    assert_same_answer(actual, expected, f"{name}: {question}")


@pytest.mark.default_cases(1)
@pytest.mark.parametrize("group", GROUPS)
def test_a_new_pickle_names_no_internals_and_keeps_every_answer(group):
    for name, create_object, queries in corpus.list_cases():
        if not name.startswith(group):
            continue
        try:
            with warnings.catch_warnings(action="ignore", category=kx.CollinearityWarning):
                original = create_object()
        except ValueError:
            assert name.endswith(("fill code", "degrees"))  # New fits refuse such data.
            continue
        expected = corpus.compute_answers(name, original, queries)
        assert expected, name
        for restored in (round_trip(original), copy.deepcopy(original), copy.copy(original)):
            assert type(restored) is type(original) or name == "record/summary"
            assert_same_answer(corpus.compute_answers(name, restored, queries), expected, name)


def test_signatures_are_those_that_stored_checkpoints_hold():
    for name, (create_model, _) in corpus.MODELS.items():
        model = create_model()
        key = f"model/{name}"
        assert model.signature == read_corpus("0.6")[key]["answers"]["signature"]
        if key not in read_corpus("0.4"):
            continue
        if isinstance(model, kx.Tuned):
            model = model.to_version_1()
        assert model.signature == read_corpus("0.4")[key]["answers"]["signature"]


@pytest.mark.default_cases(1)
@pytest.mark.parametrize("release", sorted(CHECKPOINTS))
def test_a_stored_checkpoint_resumes(release, tmp_path):
    """A study refuses a checkpoint whose identity differs, so this also pins those strings."""
    for name, stored in corpus.read_archive(CHECKPOINTS[release]).items():
        assert stored["files"], name
        for file_name, contents in stored["files"].items():
            path = tmp_path / name / file_name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(contents)
            assert len(kx.load(path).table())
        options = {"checkpoint": tmp_path / name / corpus.CHECKPOINT_NAME}
        if release == "0.1" and name in ("simulate default points", "simulate tails"):
            options["at"] = 200  # its default
        resumed = corpus.run_study(name, corpus.RESUMED_REPLICATES, **options)
        actual = corpus.compute_answer(resumed, None, "table")
        if release == "0.1":  # Version 0.2 changed kNN's labels, and widened the standard errors.
            for column in list(stored["table"]):
                if column == "model" or column.endswith("_se"):
                    del stored["table"][column]
        assert_same_answer(actual, stored["table"], name)


def test_an_old_pickled_result_can_be_saved_and_loaded(tmp_path):
    for name, case in read_corpus("0.4").items():
        if name.startswith("result"):
            pickle.loads(case["pickles"][0]).save(tmp_path / "result.npz")
            actual = corpus.compute_answer(kx.load(tmp_path / "result.npz"), None, "table")
            assert_same_answer(actual, case["answers"]["table"], name)
