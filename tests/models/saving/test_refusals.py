"""Fits that cannot be saved, writes that fail, and files that are damaged."""

import enum
import errno
import io
import json
import struct
import sys
import zipfile

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import KFold
from sklearn.preprocessing import StandardScaler

import knn_xp as kx
from knn_xp.models.saving import compute_checksum
from tests.migrations import user_code
from tests.migrations.corpus import LABELS, PORTABLE, QUERIES, X, Y


class Size(enum.StrEnum):
    SMALL = "small"


class UserSplitter(KFold):
    pass


@pytest.fixture
def path(tmp_path):
    """The file of a saved classifier."""
    path = tmp_path / "model.npz"
    kx.Tuned(kx.KNN([1, 3])).fit(X, LABELS, **PORTABLE).save(path)
    return path


def rewrite_archive(path, edit_archive, *, update_checksum=False):
    """Call `edit_archive(header, arrays)`, and write a well-formed archive of the result."""
    with np.load(path) as archive:
        arrays = dict(archive)
    header = json.loads(arrays.pop("header").item())
    edit_archive(header, arrays)
    if update_checksum:
        header["checksum"] = compute_checksum(header, arrays)
    np.savez(path, header=json.dumps(header), **arrays)


def get_state(header, kind):
    (record,) = (record for record in header["objects"] if record["kind"] == kind)
    return record["state"]["dict"]["knn_xp_state"]["dict"]


def get_targets_name(header):
    return get_state(header, "TrainingData")["y"]["array"]


@pytest.mark.parametrize(
    ("model", "description"),
    [
        (kx.Tuned(LinearRegression(), 3), "sklearn.LinearRegression"),
        (kx.Preprocessed(kx.KNN(3), StandardScaler()), "sklearn.StandardScaler"),
        (kx.KNN(3, weights=lambda distances: 1 + distances), "the function <lambda>"),
        (kx.KNN(3, metric=user_code.compute_distance), "the function compute_distance"),
        (user_code.ShiftedKNN(3), "ShiftedKNN"),
        (kx.Tuned(kx.KNN([1, 3]), UserSplitter(3)), "UserSplitter"),
    ],
    ids=["estimator", "transformer", "weights", "metric", "subclass", "splitter"],
)
def test_a_fit_with_code_is_refused_and_the_old_file_is_kept(model, description, path):
    old_bytes = path.read_bytes()
    with pytest.raises(TypeError, match=f"{description}.*Pickle the fit"):
        model.fit(X, Y, **PORTABLE).save(path)
    assert path.read_bytes() == old_bytes
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("metadata", ["text", {"size": Size.SMALL}, {"reader": [open]}], ids=str)
def test_metadata_must_be_a_mapping_of_plain_values(metadata, path):
    with pytest.raises(TypeError, match=r"^metadata"):
        kx.load(path).save(path, metadata=metadata)


def test_a_full_disk_keeps_the_old_file(path, monkeypatch):
    def write_partially(file, **arrays):
        file.write(b"PK")
        raise OSError(errno.ENOSPC, "No space left on device")

    old_bytes = path.read_bytes()
    monkeypatch.setattr(np, "savez", write_partially)
    with pytest.raises(OSError, match="No space"):
        kx.Linear().fit(X, Y, **PORTABLE).save(path)
    assert path.read_bytes() == old_bytes
    assert list(path.parent.iterdir()) == [path]


def test_a_study_does_not_take_a_saved_fit_for_its_checkpoint(path):
    old_bytes = path.read_bytes()
    with pytest.raises(ValueError, match="holds a fitted model"):
        kx.cross_validate(X, Y, kx.Tuned(kx.KNN([1, 3])), checkpoint=path, **PORTABLE)
    assert path.read_bytes() == old_bytes


def test_truncation_or_a_flipped_bit_is_an_error_or_harmless(path):
    expected = kx.load(path).predict_proba(QUERIES)
    original = path.read_bytes()
    error_count = 0
    for offset in np.random.default_rng(0).integers(len(original), size=80):
        flipped = bytearray(original)
        flipped[offset] ^= 1 << offset % 8
        for damaged in (original[:offset], flipped):
            path.write_bytes(damaged)
            try:
                loaded = kx.load(path)
            except ValueError as error:
                assert "is damaged" in str(error)
                error_count += 1
            else:
                assert_array_equal(loaded.predict_proba(QUERIES), expected)
    assert error_count > 140


def remove_member(header, arrays):
    del arrays[get_targets_name(header)]


def shorten_targets(header, arrays):
    arrays[get_targets_name(header)] = arrays[get_targets_name(header)][:, 1:]


def shift_targets(header, arrays):
    arrays[get_targets_name(header)] += 1


def pickle_targets(header, arrays):
    arrays[get_targets_name(header)] = np.array([print], object)


def remove_state_key(header, arrays):
    del get_state(header, "TunedFit")["chosen"]


def refer_to_another_kind(header, arrays):
    header["fit"] = {"object": 0}


def name_a_function_as_a_kind(header, arrays):
    header["objects"][0]["kind"] = "cubic truth"


def name_a_module(header, arrays):
    get_state(header, "FittedTunedModel")["columns"] = {"this.s": []}


def rename_format(header, arrays):
    header["format"] = "knn_xp result"


@pytest.mark.parametrize(
    "edit_archive",
    [
        remove_member,
        shorten_targets,
        shift_targets,
        remove_state_key,
        refer_to_another_kind,
        name_a_function_as_a_kind,
        name_a_module,
        rename_format,
    ],
)
@pytest.mark.parametrize("update_checksum", [False, True])
def test_inconsistent_contents_are_an_error(edit_archive, update_checksum, path):
    rewrite_archive(path, edit_archive, update_checksum=update_checksum)
    with pytest.raises(ValueError, match=r"model\.npz is damaged"):
        kx.load(path)
    assert "this" not in sys.modules


def test_a_pickled_member_is_an_error(path):
    rewrite_archive(path, pickle_targets)
    with pytest.raises(ValueError, match="is damaged"):
        kx.load(path)


def test_an_edited_option_is_an_error(path):
    def edit_archive(header, arrays):
        header["holds_training_rows"] = False

    rewrite_archive(path, edit_archive)
    with pytest.raises(ValueError, match="do not match their checksum"):
        kx.load(path)


def test_a_sparse_index_beyond_the_columns_is_an_error(path):
    def edit_archive(header, arrays):
        indices_reference = get_state(header, "SparseArray")["matrix"]["scipy.csr_array"][1]
        arrays[indices_reference["array"]][-1] = 10**6

    kx.KNN(3).fit(sparse.csr_array(X), Y, **PORTABLE).save(path)
    rewrite_archive(path, edit_archive, update_checksum=True)
    with pytest.raises(ValueError, match="is damaged"):
        kx.load(path)


def test_predictions_do_not_import_the_stored_array_library(path):
    def edit_archive(header, arrays):
        get_state(header, "FittedTunedModel")["library"] = "missing_library"

    kx.Tuned(kx.KNN([1, 3])).fit(X, Y, **PORTABLE).save(path)
    rewrite_archive(path, edit_archive, update_checksum=True)
    assert type(kx.load(path).predict(QUERIES)) is np.ndarray


def test_a_newer_version_asks_for_an_upgrade(path):
    rewrite_archive(path, lambda header, arrays: header.update(version=2))
    with pytest.raises(ValueError, match=r"version 2, newer.*upgrade"):
        kx.load(path)


def repack_archive(path, replacements, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, contents in (members | replacements).items():
            archive.writestr(name, contents)


def test_an_absurd_shape_is_refused_before_it_is_allocated(path):
    member = io.BytesIO()
    array_header = {"descr": "<f8", "fortran_order": False, "shape": (10**7, 10**7)}
    np.lib.format.write_array_header_1_0(member, array_header)
    repack_archive(path, {"array.0.npy": member.getvalue()})
    with pytest.raises(ValueError, match=r"is damaged.*shape \(10000000, 10000000\) in 0 bytes"):
        kx.load(path)


def test_an_absurd_member_size_is_refused(path):
    repack_archive(path, {})
    contents = bytearray(path.read_bytes())
    # The uncompressed size is 24 bytes into an entry of the central directory.
    struct.pack_into("<I", contents, contents.rindex(b"PK\1\2") + 24, 4 * 10**9)
    path.write_bytes(contents)
    with pytest.raises(ValueError, match=r"is damaged.*declare 4,000,"):
        kx.load(path)


def test_a_file_that_the_user_compressed_still_loads(path):
    expected = kx.load(path).predict(QUERIES)
    repack_archive(path, {}, zipfile.ZIP_DEFLATED)
    assert_array_equal(kx.load(path).predict(QUERIES), expected)
