"""When the batched scan ranks by float32 products. The kernel and the cost model both need it."""

_MIN_COLUMNS = 16
_MIN_SPEEDUP = 1.3


def count_equivalent_rows(n: int, m: int, k: int, *, needs_sums: bool) -> float:
    """The rows that an exact scan measures in the time that products take, for each of `m` queries.

    The terms are for the products, for rounding the rows, and for the sums that must be exact.
    """
    exact_count = k if needs_sums else 2
    return n / 4 + 8 * n / m + 10 * exact_count


def should_use_products(n: int, p: int, m: int, k: int, *, needs_sums: bool) -> bool:
    """For a Euclidean search. Shorter rows spend most of their time on selection in either case."""
    if p < _MIN_COLUMNS or n <= 2 * k + 40:
        return False
    return _MIN_SPEEDUP * count_equivalent_rows(n, m, k, needs_sums=needs_sums) < n
