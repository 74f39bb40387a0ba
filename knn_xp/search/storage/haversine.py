"""The haversine distance: the angle between points given by latitude and longitude in radians."""

import math

from knn_xp.backend import Array, Context
from knn_xp.backend.arrays import float64
from knn_xp.search.storage.reranked import RerankedStorage

# The margin admits a bound that was rounded to float32, or to four decimals.
_MAX_LATITUDE = math.pi / 2 + 1e-4
_MAX_LONGITUDE = 2 * math.pi + 1e-4


class HaversineStorage(RerankedStorage):
    """The embeddings are points on the unit sphere, whose chords grow with the angle."""

    def _prepare_storage(self, scale: bool, max_abs: float | None) -> None:
        if self.X.shape[2] != 2:
            raise ValueError(
                f"Haversine distance only valid in 2 dimensions, but X has {self.X.shape[2]} "
                "columns; give the latitude and then the longitude, in radians."
            )
        xp = self.ctx.xp
        extremes = xp.concat([xp.min(self.X, axis=1), xp.max(self.X, axis=1)])
        self._max_row_error = xp.max(_bound_chord_errors(extremes, self.ctx))
        super()._prepare_storage(scale, max_abs)

    def prepare_rows(self, rows: Array, ctx: Context) -> Array:
        if self.metric.checks_radians:
            _check_radians(rows, ctx)
        return rows

    def embed_rows(self, rows: Array, batch_slice: slice, ctx: Context) -> Array:
        xp = ctx.xp
        latitudes, longitudes = _split_angles(rows)
        radii = xp.cos(latitudes)
        coordinates = [radii * xp.cos(longitudes), radii * xp.sin(longitudes), xp.sin(latitudes)]
        return xp.stack(coordinates, axis=-1)

    def compute_distances(
        self, queries: Array, rows: Array, batch_slice: slice, ctx: Context
    ) -> Array:
        xp = ctx.xp
        query_latitudes, query_longitudes = _split_angles(queries)
        row_latitudes, row_longitudes = _split_angles(rows)
        latitude_sines = xp.sin(query_latitudes / 2 - row_latitudes / 2)
        longitude_sines = xp.sin(query_longitudes / 2 - row_longitudes / 2)
        haversines = (
            latitude_sines * latitude_sines
            + xp.cos(query_latitudes) * xp.cos(row_latitudes) * longitude_sines * longitude_sines
        )
        return 2 * xp.asin(xp.sqrt(xp.clip(haversines, 0.0, 1.0)))

    def bound_embedded_distances(
        self, distances: Array, queries: Array, embeddings: Array, ctx: Context
    ) -> Array:
        chords = 2 * ctx.xp.sin(ctx.xp.minimum(distances, math.pi) / 2)
        return chords + self._max_row_error + _bound_chord_errors(queries, ctx)


def _check_radians(rows: Array, ctx: Context) -> None:
    """Raise `ValueError` if a coordinate is out of range. Near the equator, only longitudes are."""
    xp = ctx.xp
    latitudes, longitudes = _split_angles(rows)
    for name, angles, limit, limit_name in (
        ("latitude", latitudes, _MAX_LATITUDE, "π/2"),
        ("longitude", longitudes, _MAX_LONGITUDE, "2π"),
    ):
        extreme = max(float(xp.min(angles)), float(xp.max(angles)), key=abs)
        if abs(extreme) > limit:
            raise ValueError(
                f"metric='haversine' takes radians, in which no {name} exceeds ±{limit_name}, but "
                f"got the {name} {extreme:g}. Give the latitude and then the longitude, and "
                "convert degrees with np.radians."
            )


def _split_angles(rows: Array) -> tuple[Array, Array]:
    """Return the latitudes and the longitudes, in float64."""
    return float64(rows[..., 0]), float64(rows[..., 1])


def _bound_chord_errors(rows: Array, ctx: Context) -> Array:
    """Return a bound on the rounding error that each row adds to a chord, by either formula."""
    latitudes, longitudes = map(ctx.xp.abs, _split_angles(rows))
    # Past a pole the cosine is negative, so the two squares can cancel and lose half their digits.
    cancellation_errors = 1e-7 * float64(latitudes > math.pi / 2)
    return 4e-15 + 4e-16 * (latitudes + longitudes) + cancellation_errors
