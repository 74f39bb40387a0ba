"""A fit's file gives the same answers after loading, in this release and in every later one."""

import pytest

import knn_xp as kx
from tests.migrations import corpus, saved_fits
from tests.migrations.test_corpus import assert_same_answer
from tests.oracles import DATA

ARCHIVES = {path.stem.partition("-")[2]: path for path in sorted(DATA.glob("v*/fits-*.xz"))}


@pytest.mark.default_cases(1)
@pytest.mark.parametrize("name", saved_fits.CASE_NAMES[::-1])
def test_a_new_file_keeps_every_answer(name, tmp_path):
    fit = saved_fits.create_fit(name)
    fit.save(tmp_path / "model.npz")
    loaded = kx.load(tmp_path / "model.npz")
    assert type(loaded) is type(fit)
    expected = saved_fits.compute_answers(name, fit)
    assert_same_answer(saved_fits.compute_answers(name, loaded), expected, name)


@pytest.mark.parametrize("release", ARCHIVES)
def test_a_stored_file_answers_as_it_did(release, tmp_path):
    cases = corpus.read_archive(ARCHIVES[release])
    assert cases
    path = tmp_path / "model.npz"
    for name, case in cases.items():
        path.write_bytes(case["file"])
        fit = kx.load(path)
        assert fit.metadata == saved_fits.METADATA
        assert_same_answer(saved_fits.compute_answers(name, fit), case["answers"], name)
