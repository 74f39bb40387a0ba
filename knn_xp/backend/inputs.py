"""Checks of data: users' arrays, lists and frames in; finite numeric arrays out.

Nothing here casts or copies a numeric array, so that a large input can be read tile by tile.
"""

import datetime
import math
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from knn_xp.backend.arrays import Array, is_device_array, itemsize, namespace, to_host
from knn_xp.backend.column_types import (
    NUMPY_TIME_TYPES,
    check_no_categorical_columns,
    check_no_time_columns,
    column_names,
)
from knn_xp.backend.context import Context
from knn_xp.backend.libraries import admitted
from knn_xp.backend.origins import (
    EXACT_INTEGERS,
    Origin,
    check_distinct,
    check_exact,
    counted_from,
    origin_of,
)
from knn_xp.backend.sparse import SparseArray, canonical, is_sparse, stored_like, with_values
from knn_xp.backend.threads import run_parallel
from knn_xp.backend.tiles import tiles

Columns = tuple[Any, ...] | None
_NOT_NUMBERS = (str, datetime.date, datetime.time, datetime.timedelta, *NUMPY_TIME_TYPES)
_NATIVE_FLOATS = (np.dtype(np.float64), np.dtype(np.float32))
# Up to this size, Python's functions on a list are faster than two NumPy reductions.
_MAX_LISTED_VALUES = 32
_L2_CACHE_BYTES = 2**19
MAX_DOWNLOADED_VALUES = 4096
"""Up to this size, a copy to the host takes less time than launching a reduction on a GPU."""


def as_numbers(x: Any, name: str, ctx: Context) -> Array:
    """`x` as an array of real numbers on the context's device. NaN may remain."""
    if type(x) is np.ndarray and ctx.xp is np and x.dtype in _NATIVE_FLOATS:
        return x
    if not is_device_array(x := admitted(x)):
        x = _host_numbers(x, name)
    elif namespace(x).isdtype(x.dtype, "complex floating"):
        raise ValueError(f"Complex data not supported: {name} must hold real numbers.")
    x = ctx.asarray(x)
    if x.dtype == ctx.xp.bool:
        return x.view(np.uint8) if ctx.xp is np else ctx.xp.astype(x, ctx.xp.uint8)
    return x


def as_rows(x: Any, name: str, ctx: Context, *, allow_empty: bool = False) -> Array:
    """`x` as finite rows `(..., n, p)`. A 1-D `x` is one feature."""
    rows, _ = measured_rows(x, name, ctx, allow_empty=allow_empty)
    check_no_categorical_columns(x, name)
    return rows


def measured_rows(
    x: Any, name: str, ctx: Context, *,
    allow_empty: bool = False, check: bool = True, sparse: bool = False, allow_nan: bool = False,
) -> tuple[Array, float]:  # fmt: skip
    """`as_rows`, and the largest absolute value, which the `check` for NaN finds on its way.

    If they may be `sparse`, such rows come as a `SparseArray`.
    """
    rows = _sparse_rows(x, name, ctx) if sparse and is_sparse(x) else as_numbers(x, name, ctx)
    if rows.ndim < 2:
        rows = ctx.xp.reshape(rows, (math.prod(rows.shape), 1))
    if rows.shape[-1] == 0:
        raise ValueError(f"{name} has no columns (shape {rows.shape}); give at least one feature.")
    if 0 in rows.shape[:-2] or (rows.shape[-2] == 0 and not allow_empty):
        raise ValueError(f"{name} has no rows (shape {rows.shape}); give at least one.")
    return rows, check_finite(rows, name, ctx, column_names(x), allow_nan) if check else math.inf


def training_rows(
    X: Any, ctx: Context, *,
    movable: bool, sparse: bool = False, allow_nan: bool = False, copy: bool = False,
    allow_categories: bool = False,
) -> tuple[Array, float, Origin]:  # fmt: skip
    """`measured_rows`, counted from an origin if they need one and the fit is `movable`.

    With `copy`, they are a `private_copy`, and each tile is checked while it is still in cache.
    """
    rows, sizes = measured_rows(X, "X", ctx, check=False, sparse=sparse)[0], list[float]()
    if not allow_categories:
        check_no_categorical_columns(X, "X")
    if copy:
        rows = private_copy(rows, ctx, lambda tile: sizes.append(_largest(tile, ctx)))
    finite = sizes and all(map(math.isfinite, sizes))
    size = max(sizes) if finite else check_finite(rows, "X", ctx, column_names(X), allow_nan)
    if isinstance(rows, SparseArray):
        if size >= EXACT_INTEGERS and movable:
            check_exact(rows.source.data, "X")
        return rows, size, None
    if size < EXACT_INTEGERS or not movable or (origin := origin_of(X)) is None:
        return rows, size, None
    moved = counted_from(X, origin)
    check_distinct(X, moved, "X")
    return *measured_rows(moved, "X", ctx), origin


def measured_queries(
    queries: Any,
    X: Array,
    columns: Columns,
    ctx: Context,
    name: str = "queries",
    origin: Origin = None,
    check: bool = True,
    sparse: bool = False,
    allow_nan: bool = False,
) -> tuple[Array, float]:
    """`measured_rows` for queries of `X`, whose `columns` a data frame is matched to by name.

    Queries of sparse rows become sparse. Sparse queries of dense rows are left to `stored_like`.
    """
    queries = match_columns(admitted(queries), columns, name)
    rows, size = measured_rows(
        queries,
        name,
        ctx,
        allow_empty=True,
        check=check or bool(origin),
        sparse=sparse,
        allow_nan=allow_nan,
    )
    if rows.shape[-1] != X.shape[-1]:
        hint = " For a single row, pass [row]." if rows.shape[-2:] == (X.shape[-1], 1) else ""
        raise ValueError(
            f"{name} has {rows.shape[-1]} columns (shape {rows.shape}) but X has {X.shape[-1]}; "
            f"they must have the same features.{hint}"
        )
    if origin is not None and rows.shape[-2]:
        queries = stored_like(rows, X) if is_sparse(rows) else queries
        return measured_rows(counted_from(queries, origin), name, ctx)
    return stored_like(rows, X) if is_sparse(X) else rows, size


def as_queries(
    queries: Any,
    X: Array,
    columns: Columns,
    ctx: Context,
    name: str = "queries",
    origin: Origin = None,
) -> Array:
    """`queries` as finite rows `(..., m, p)` with the columns of `X`."""
    return measured_queries(queries, X, columns, ctx, name, origin)[0]


def as_targets(y: Any, X: Array, ctx: Context, name: str = "y") -> tuple[Array, bool]:
    """`y` as finite columns `(..., n, targets)`, and whether there are several targets."""
    values, n = as_numbers(y, name, ctx), X.shape[-2]
    if values.ndim == X.ndim and values.shape[-2] == n and values.shape[-1] > 0:
        columns = values
    elif values.ndim >= 1 and values.shape[-1] == n:
        columns = values[..., None]
    else:
        raise ValueError(
            f"{name} has shape {values.shape} but X has {n} rows (shape {X.shape}); "
            f"give one value of {name} for each row."
        )
    check_finite(columns, name, ctx, column_names(y))
    batch_shape(X=X, **{name: columns})
    return columns, columns.shape[-1] > 1


def as_weights(weights: Any, X: Array, ctx: Context, name: str = "sample_weight") -> Array:
    """Row weights as float64 `(..., n)`: finite, not negative and not all zero."""
    xp = ctx.xp
    columns, several = as_targets(weights, X, ctx, name)
    if several:
        raise ValueError(f"{name} has shape {columns.shape}; give one weight for each row.")
    values = xp.astype(columns[..., 0], xp.float64)
    if (least := float(xp.min(values))) < 0:
        raise ValueError(f"{name} holds {least}; weights must not be negative.")
    if bool(xp.any(xp.max(values, axis=-1) == 0)):
        raise ValueError(f"{name} is zero for every row; at least one weight must be positive.")
    return values


def batch_shape(**arrays: Array) -> tuple[int, ...]:
    """The leading axes that the named `(..., a, b)` arrays broadcast to."""
    try:
        return np.broadcast_shapes(*(x.shape[:-2] for x in arrays.values()))
    except ValueError:
        shapes = " and ".join(f"{name} {x.shape[:-2]}" for name, x in arrays.items())
        raise ValueError(f"The leading (batch) axes of {shapes} do not match.") from None


def match_columns(x: Any, columns: Columns, name: str, source: str = "X") -> Any:
    """A data frame with its columns in the order of `source`'s; anything else as it is."""
    own = column_names(x)
    if own is None or columns is None or own == columns:
        return x
    if Counter(own) != Counter(columns) or len(set(own)) < len(own):
        raise ValueError(
            f"{name} has columns {list(own)} but {source} has {list(columns)}; "
            "the names must match."
        )
    return x.select(list(columns)) if hasattr(x, "schema") else x[list(columns)]


def check_finite(
    rows: Array, name: str, ctx: Context, columns: Columns = None, allow_nan: bool = False
) -> float:
    """The largest absolute value in `(..., n, p)`. Raises at NaN or infinity, naming its place."""
    xp = ctx.xp
    if 0 in rows.shape:
        return 0.0
    if isinstance(rows, SparseArray):
        return _largest_stored(rows.matrix(), name)

    if type(rows) is np.ndarray and rows.nbytes <= ctx.tile_bytes and not allow_nan:
        size = _largest(rows, ctx)
        if math.isfinite(size):
            return size

    if rows.ndim > 2 and isinstance(rows, np.ndarray) and rows.flags.c_contiguous:
        with suppress(ValueError):  # unbroken tiles are quicker, but cannot name a bad place
            return check_finite(rows.reshape(-1, rows.shape[-1]), name, ctx, None, allow_nan)

    def values(tile: slice) -> Array:
        part = rows[..., tile, :]
        return xp.where(xp.isnan(part), 0, part) if allow_nan else part

    parts = _row_tiles(rows, ctx)
    sizes = run_parallel(lambda tile: _largest(values(tile), ctx), parts, ctx.threads)
    for tile, size in zip(parts, sizes, strict=True):
        if not math.isfinite(size):
            part = to_host(values(tile))
            *batch, row, column = (int(i) for i in np.argwhere(~np.isfinite(part))[0])
            value = part[(*batch, row, column)]
            place = f"row {tile.start + row}, column {columns[column] if columns else column!r}"
            place += f" of batch member {tuple(batch)}" if batch else ""
            raise _not_finite(name, value, place)
    return max(sizes)


def _largest(part: Array, ctx: Context) -> float:
    """The largest absolute value, which is not finite if any value is not."""
    if type(part) is not np.ndarray:
        if not ctx.on_gpu or part.size > MAX_DOWNLOADED_VALUES:
            return max(-float(ctx.xp.min(part)), float(ctx.xp.max(part)))
        part = to_host(part)
    if part.nbytes > _L2_CACHE_BYTES and part.flags.forc:  # so that the second pass hits the cache
        values = part.ravel("K")
        blocks = tiles(part.size, _L2_CACHE_BYTES // part.itemsize)
        return float(np.max([_largest(values[block], ctx) for block in blocks]))
    if part.size > _MAX_LISTED_VALUES:
        return max(-float(part.min()), float(part.max()))
    items = part.ravel().tolist()
    return math.nan if any(map(math.isnan, items)) else float(max(map(abs, items)))


def _largest_stored(rows: Any, name: str) -> float:
    size = max(-float(rows.data.min(initial=0)), float(rows.data.max(initial=0)))
    if not math.isfinite(size):
        first = np.argmin(np.isfinite(rows.data))
        place = f"row {rows.indptr.searchsorted(first, 'right') - 1}, column {rows.indices[first]}"
        raise _not_finite(name, rows.data[first], place)
    return size


def _not_finite(name: str, value: float, place: str) -> ValueError:
    shown = "NaN" if np.isnan(value) else f"{value} (infinity)"
    return ValueError(f"{name} holds {shown} at {place}; drop or fill it first.")


def check_not_masked(x: Any, name: str = "y") -> None:
    """NumPy drops the mask of an array, or of a list's rows, and would use the hidden values."""
    parts = x if isinstance(x, list | tuple) else [x]
    any_masks = any(issubclass(kind, np.ma.MaskedArray) for kind in set(map(type, parts)))
    if any_masks and any(map(np.ma.is_masked, parts)):
        raise ValueError(f"{name} has masked values; drop or fill them first.")


def private_copy(rows: Array, ctx: Context, see: Callable[[Array], Any] = lambda _: None) -> Array:
    """`(..., n, p)` safe from later edits. A read-only memory map stays on its disk.

    `see` is given each tile that is copied.
    """
    if isinstance(rows, SparseArray):
        return type(rows)(rows.source.copy(), rows.numbers)
    base = rows
    while base is not None and not isinstance(base, np.memmap):
        base = getattr(base, "base", None)
    if base is not None and not base.flags.writeable:
        return rows
    copy = ctx.empty(rows.shape, rows.dtype)

    parts = _row_tiles(rows, ctx, 1 if ctx.on_gpu else 4)

    def fill(run: slice) -> None:
        for tile in parts[run]:
            copy[..., tile, :] = rows[..., tile, :]
            see(copy[..., tile, :])

    # Each thread takes a run of tiles, so that two seldom wait for the same fresh page.
    run_parallel(fill, tiles(len(parts), max(4, len(parts) // (4 * ctx.threads))), ctx.threads)
    return copy


def _row_tiles(rows: Array, ctx: Context, parts: int = 1) -> list[slice]:
    row_bytes = itemsize(rows) * math.prod(rows.shape) // rows.shape[-2]
    return tiles(rows.shape[-2], ctx.tile_bytes // (parts * row_bytes))


def _sparse_rows(x: Any, name: str, ctx: Context) -> SparseArray:
    if isinstance(x, SparseArray):
        return ctx.asarray(x)
    if is_device_array(getattr(x, "data", None)):
        raise TypeError(
            f"{name} is sparse and on a GPU; sparse rows run on the host, as {name}.get()."
        )
    *leading, p = x.shape if len(x.shape) > 1 else (*x.shape, 1)
    matrix = canonical(x if len(x.shape) == 2 else x.reshape((math.prod(leading), p)))
    matrix = with_values(matrix, as_numbers(matrix.data, name, ctx.on_host()))
    return ctx.asarray(SparseArray(matrix, np.arange(matrix.shape[0]).reshape(leading)))


def _host_numbers(x: Any, name: str) -> np.ndarray:
    if is_sparse(x):
        raise TypeError(f"{name} is sparse, which is not supported; pass {name}.toarray().")
    check_not_masked(x, name)
    kinds = (
        {getattr(dtype, "kind", "O") for dtype in x.dtypes}
        if hasattr(x, "iloc") and x.ndim == 2
        else set()
    )
    if len(kinds) > 1 and kinds <= set("biuf"):  # mixed columns would come out as objects
        return x.to_numpy(dtype=float, na_value=np.nan)
    if hasattr(x, "schema") or not kinds <= set("biuf"):
        check_no_time_columns(x, name)
    if hasattr(x, "column_names"):  # pyarrow's own conversion interleaves the columns, slowly
        columns = [np.asarray(column) for column in x.columns]
        if columns and all(column.dtype.kind in "biuf" for column in columns):
            return np.stack(columns).T
    try:
        values = np.asarray(x)
    except ValueError:
        raise ValueError(f"{name} has rows of different lengths; give a full table.") from None
    kind = values.dtype.kind
    if kind == "c":
        raise ValueError(f"Complex data not supported: {name} must hold real numbers.")
    if kind in "biuf":
        return values if values.dtype.isnative and values.itemsize <= 8 else values.astype(float)
    if kind == "O" and hasattr(x, "isna"):
        values = x.to_numpy(dtype=object, na_value=np.nan)
    if kind == "O" and not any(isinstance(value, _NOT_NUMBERS) for value in values.flat):
        try:
            return values.astype(float)
        except (TypeError, ValueError) as error:
            raise TypeError(f"{name} must hold numbers only: {error}.") from None
    raise ValueError(f"{name} holds {_first_non_number(x, values)}; convert it to numbers first.")


def _first_non_number(x: Any, values: np.ndarray) -> str:
    if values.dtype.kind in "OU" and values.ndim in (1, 2):
        columns = column_names(x)
        for place, value in np.ndenumerate(np.asarray(x, dtype=object)):
            if isinstance(value, _NOT_NUMBERS):
                where = [f"column {columns[j] if columns else j!r}" for j in place[1:]]
                shown = f"the text {value!r}" if isinstance(value, str) else f"the time {value}"
                return f"{shown} at {', '.join([f'row {place[0]}', *where])}"
    return f"values of type {values.dtype}"
