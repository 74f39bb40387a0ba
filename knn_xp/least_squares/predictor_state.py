"""A `Predictor` as the plain state that pickles of `lstsq` results hold, and back."""

from knn_xp.backend import Context
from knn_xp.backend.pickles import State
from knn_xp.least_squares.predictor import Predictor
from knn_xp.least_squares.sandwich import Sandwich
from knn_xp.linalg.newton import NewtonBasis
from knn_xp.linalg.polynomials import PolynomialBasis


def get_predictor_state(predictor: Predictor) -> State:
    ctx = predictor.basis.ctx
    sandwich = None
    if predictor.sandwich is not None:
        sandwich = {
            "meat": predictor.sandwich.meat,
            "unknown": predictor.sandwich.unknown,
            "outliers": predictor.sandwich.outliers,
        }
    return {
        "context": ctx,
        "basis": _get_basis_state(predictor.basis),
        "transform": predictor.transform,
        "solution": predictor.solution,
        "sigma": predictor.sigma,
        "df_residual": predictor.df_residual,
        "is_float32": bool(predictor.dtype == ctx.xp.float32),
        "limits": predictor.estimability_matrix,
        "is_wide": predictor.is_wide,
        "origin": predictor.origin,
        "sandwich": sandwich,
        "new_row_variance": predictor.new_row_variance,
    }


def restore_predictor(state: State) -> Predictor:
    ctx = state["context"]
    sandwich = None
    if state["sandwich"] is not None:
        sandwich = Sandwich(
            meat=state["sandwich"]["meat"],
            unknown=state["sandwich"]["unknown"],
            outliers=state["sandwich"]["outliers"],
        )
    return Predictor(
        basis=_restore_basis(state["basis"], ctx),
        transform=state["transform"],
        solution=state["solution"],
        sigma=state["sigma"],
        df_residual=state["df_residual"],
        dtype=ctx.xp.float32 if state["is_float32"] else ctx.xp.float64,
        estimability_matrix=state["limits"],
        is_wide=state["is_wide"],
        origin=state["origin"],
        sandwich=sandwich,
        new_row_variance=state["new_row_variance"],
    )


def _get_basis_state(basis: PolynomialBasis) -> State:
    newton = None
    if isinstance(basis, NewtonBasis):
        newton = {
            "feature": basis.feature,
            "parent": basis.parent,
            "shift": basis.shift,
            "mix": basis.multipliers,
            "pivot": basis.pivot,
            "residue": basis.residue,
        }
    return {
        "degree": basis.degree,
        "has_intercept": basis.has_intercept,
        "is_chebyshev": basis.is_chebyshev,
        "centre": basis.centre,
        "scale": basis.scale,
        "resolution": basis.resolution,
        "newton": newton,
    }


def _restore_basis(state: State, ctx: Context) -> PolynomialBasis:
    basis = PolynomialBasis(
        degree=state["degree"],
        has_intercept=state["has_intercept"],
        is_chebyshev=state["is_chebyshev"],
        centre=state["centre"],
        scale=state["scale"],
        resolution=state["resolution"],
        ctx=ctx,
    )
    newton = state["newton"]
    if newton is None:
        return basis
    return NewtonBasis(
        **vars(basis),
        feature=newton["feature"],
        parent=newton["parent"],
        shift=newton["shift"],
        multipliers=newton["mix"],
        pivot=newton["pivot"],
        residue=newton["residue"],
    )
