"""The random numbers of some replicates. Those of replicate r depend on (seed, r) alone."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property

import numpy as np

from knn_xp import kernels
from knn_xp.backend import Array, Context, philox
from knn_xp.backend.global_random import GlobalRandomGuard, RandomStream
from knn_xp.backend.scalars import whole_number
from knn_xp.kernels import registry

SECONDS_PER_DRAW = 4e-8  # in portable code


class Stream(IntEnum):
    """Independent streams within one draw. Changing a number changes every stored study."""

    FEATURES = 0
    MIXING = 1
    RESPONSE = 2
    MODEL = 3


class Purpose(IntEnum):
    """Independent draws under one seed."""

    TRAINING = 0
    POINTS = 1
    PROBE = 2
    SHORT_BATCHES = 3
    LONG_BATCHES = 4
    IN_SAMPLE = 5
    BEST_FIT = 6
    MOMENTS = 7


@dataclass(frozen=True)
class Draws:
    seed: int
    replicates: np.ndarray
    ctx: Context
    purpose: Purpose = Purpose.TRAINING
    generator_ctx: Context | None = None
    """If set, the numbers are generated in this context, and then copied to `ctx`."""

    @classmethod
    def single(cls, seed: int, ctx: Context, purpose: Purpose, replicate: int = 0) -> "Draws":
        return cls(seed, np.array([replicate]), ctx, purpose)

    @classmethod
    def on_host(cls, seed: int, replicate: int = 0) -> "Draws":
        """A training set for a user to keep. Kernels, which round differently, are left out."""
        return cls.single(
            checked_seed(seed), Context.of(engine="portable"), Purpose.TRAINING, replicate
        )

    def uniform(
        self, stream: Stream, shape: tuple[int, ...], shift: float = 0, scale: float = 1
    ) -> Array:
        """`shift + scale * u`, `(replicates, *shape)`, with u uniform on (0, 1)."""
        return self._fill(stream, shape, False, shift, scale)

    def normal(
        self, stream: Stream, shape: tuple[int, ...], shift: float = 0, scale: float = 1
    ) -> Array:
        """`shift + scale * z`, `(replicates, *shape)`, with z standard normal."""
        return self._fill(stream, shape, True, shift, scale)

    def create_generator(self, stream: Stream, index: int = 0) -> "np.random.Generator":
        """A new NumPy generator for the replicate at `index`."""
        return np.random.default_rng(self._create_seed_sequence(stream, index))

    def call_sampler[T](
        self,
        sampler: "Callable[[np.random.Generator, int], T]",
        stream: Stream,
        guard: GlobalRandomGuard,
    ) -> list[T]:
        """`sampler(rng, index)` for each replicate, reproducible even if it ignores `rng`."""

        def call_once(index: int) -> T:
            return sampler(self.create_generator(stream, index), index)

        def create_global_stream(index: int) -> RandomStream:
            (child_sequence,) = self._create_seed_sequence(stream, index).spawn(1)
            return RandomStream(child_sequence.generate_state(4).tolist())

        return guard.map_calls(call_once, len(self.replicates), create_global_stream)

    def model_seeds(self) -> np.ndarray:
        """A 32-bit seed for each replicate, for models that draw random numbers."""
        host = self if self.ctx.xp is np else replace(self, ctx=Context.of(engine="portable"))
        return host.uniform(Stream.MODEL, (), 0, 2**32).astype(np.uint64)

    @cached_property
    def _on_device(self) -> Array:
        return self.ctx.asarray(self.replicates, self.ctx.xp.int64)

    def _create_seed_sequence(self, stream: Stream, index: int) -> "np.random.SeedSequence":
        key = (self._number(stream), int(self.replicates[index]))
        return np.random.SeedSequence(self.seed, spawn_key=key)

    def _number(self, stream: Stream) -> int:
        return 16 * self.purpose + stream

    def _fill(
        self, stream: Stream, shape: tuple[int, ...], normal: bool, shift: float, scale: float
    ) -> Array:
        if self.generator_ctx is not None:
            draws = replace(self, ctx=self.generator_ctx, generator_ctx=None)
            return self.ctx.asarray(draws._fill(stream, shape, normal, shift, scale))
        ctx, count, size = self.ctx, len(self.replicates), math.prod(shape)
        seconds = SECONDS_PER_DRAW * count * size
        generator = kernels.find_kernel(registry.RANDOM, ctx, seconds_saved=seconds) or philox
        numbers = self.seed, self._number(stream), self._on_device
        request = philox.Request(*numbers, size, normal, float(shift), float(scale))
        values = generator.fill(request, ctx)
        return ctx.xp.reshape(values, (count, *shape))


def checked_seed(seed: int) -> int:
    if whole_number("seed", seed, 0) >= 2**64:
        raise ValueError(f"seed={seed} must be below 2**64.")
    return int(seed)
