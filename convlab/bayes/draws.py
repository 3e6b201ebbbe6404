"""Storage of posterior draws in bounded memory, and the records that samplers return."""

import copy
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from convlab.arrays import Matrix, Vector
from convlab.bayes.joint_model import JointModel
from convlab.bayes.variances import VarianceParameters

MAX_KEPT_EFFECTS = 10_000_000
"""Limit on stored draws × random effects (80 MB). Beyond it the stored draws are thinned."""
MAX_BATCH_ELEMENTS = 500_000
"""Approximate size of the largest temporary array in a batch of draws (4 MB)."""

type ProgressCallback = Callable[[str, int, int], None]
"""Called with the name of a stage, its completed steps and its total steps."""


@dataclass(frozen=True)
class Guarantee:
    """What is known about the distance between the distribution of the draws and the posterior."""

    kind: Literal["exact", "proven bound", "estimated bound", "diagnostics only"]
    statement: str
    bound: float | None = None
    """An upper bound on the total-variation distance of each draw from the posterior."""
    sweeps: int | None = None
    """The length of the separate chain that produces each draw."""
    shortfalls: tuple[str, ...] = ()
    """A message for each tolerance or diagnostic threshold that the draws fail."""

    @property
    def ok(self) -> bool:
        """Whether there are no `shortfalls`."""
        return not self.shortfalls

    def __str__(self) -> str:
        return " ".join([f"Guarantee: {self.kind}.", self.statement, *self.shortfalls])


class RunningMoments:
    """The elementwise mean and SD of a stream of vectors, by the shifted-data algorithm."""

    def __init__(self) -> None:
        self._count = 0

    def add_rows(self, vectors: Matrix) -> None:
        """Update the moments with each row of `vectors`."""
        if not self._count:
            self._shift, self._sums = vectors[0].copy(), np.zeros((2, vectors.shape[1]))
        shifted = vectors - self._shift
        self._sums += shifted.sum(axis=0), np.einsum("ij,ij->j", shifted, shifted)
        self._count += len(vectors)

    @property
    def mean(self) -> Vector:
        return self._shift + self._sums[0] / self._count

    @property
    def sd(self) -> Vector:
        sum_of_squares = np.maximum(self._sums[1] - self._sums[0] ** 2 / self._count, 0)
        return np.sqrt(sum_of_squares / max(self._count - 1, 1))


class DrawStore:
    """An accumulator for `draw_count` draws of the effects of `joint`, in the units of the data.

    It keeps every draw of the fixed effects and every `stride`-th draw of the random effects. The
    moments of the random effects and of the group coefficients use every draw. `stride` is a
    multiple of `base_stride`.
    """

    def __init__(self, joint: JointModel, draw_count: int, base_stride: int = 1) -> None:
        self.joint = joint
        effect_count = draw_count * joint.random_count
        self.stride = base_stride * math.ceil(effect_count / (base_stride * MAX_KEPT_EFFECTS))
        self.fixef = np.empty((draw_count, joint.fixed_count))
        self.ranef = np.empty((math.ceil(draw_count / self.stride), joint.random_count))
        self.ranef_moments, self.coef_moments = RunningMoments(), RunningMoments()
        self._stored_count = self._buffered_count = 0
        self._buffer: list[tuple[Matrix, Matrix]] = []

    @property
    def missing_count(self) -> int:
        """The number of draws that are still to be added."""
        return len(self.fixef) - self._stored_count - self._buffered_count

    def enlarge(self, added_count: int) -> DrawStore:
        """Return a copy of this full store with capacity for `added_count` more draws."""
        other = DrawStore(self.joint, len(self.fixef) + added_count, self.stride)
        other.fixef[: len(self.fixef)], other._stored_count = self.fixef, len(self.fixef)
        thinned = self.ranef[:: other.stride // self.stride]
        other.ranef[: len(thinned)] = thinned
        other.ranef_moments = copy.deepcopy(self.ranef_moments)
        other.coef_moments = copy.deepcopy(self.coef_moments)
        return other

    def add_draws(self, beta: Matrix, effects: Matrix) -> None:
        """Add whitened draws of β and b, one in each row. Rows beyond `draw_count` are dropped."""
        capacity = self.missing_count
        self._buffer.append((beta[:capacity], effects[:capacity]))
        self._buffered_count += min(capacity, len(beta))
        is_buffer_full = self._buffered_count * effects.shape[1] >= MAX_BATCH_ELEMENTS // 4
        if len(beta) >= capacity or is_buffer_full:
            self._flush_buffer()

    def _flush_buffer(self) -> None:
        beta, effects = map(np.concatenate, zip(*self._buffer, strict=True))
        fixef, ranef = self.joint.unwhiten_fixef(beta), self.joint.unwhiten_ranef(effects)
        self.fixef[self._stored_count : self._stored_count + len(fixef)] = fixef
        thinned = ranef[-self._stored_count % self.stride :: self.stride]
        start = math.ceil(self._stored_count / self.stride)
        self.ranef[start : start + len(thinned)] = thinned
        self.ranef_moments.add_rows(ranef)
        self.coef_moments.add_rows(self.joint.centring.compute_coefficients(fixef, ranef))
        self._stored_count += len(fixef)
        self._buffered_count, self._buffer = 0, []


class SamplerResult(NamedTuple):
    """The output of a sampler. Draw i comes from chain i mod `chain_count`."""

    method: str
    store: DrawStore
    variances: VarianceParameters
    """One value if the variances were fixed, and otherwise a batch with one for each draw."""
    guarantee: Guarantee
    resume: Callable[[DrawStore, np.random.Generator, ProgressCallback], SamplerResult]
    """Continues the run until an enlarged copy of `store` is full. It mutates nothing else."""
    rng: np.random.Generator
    """A copy of the generator in its state after the last draw."""
    chain_count: int = 1
    diagnostics: Matrix | None = None
    """For dependent draws, each parameter's bulk ESS, tail ESS and R-hat."""
    pilot_mean: Vector | None = None
    """The pilot run's estimate of the posterior mean of γ."""


class IndependentSampler(NamedTuple):
    """A source of independent draws at fixed `variances`."""

    method: str
    generate_batches: Callable[[int, np.random.Generator], Iterator[tuple[Matrix, Matrix]]]
    """Yields batches of whitened β and b, with the given total number of draws."""
    variances: VarianceParameters
    guarantee: Guarantee
    pilot_mean: Vector | None = None

    def fill_store(
        self, store: DrawStore, rng: np.random.Generator, report_progress: ProgressCallback
    ) -> SamplerResult:
        """Add the draws that `store` lacks."""
        draw_count = store.missing_count
        for beta, effects in self.generate_batches(draw_count, rng):
            store.add_draws(beta, effects)
            report_progress("Drawing", draw_count - store.missing_count, draw_count)
        return SamplerResult(
            self.method,
            store,
            self.variances,
            self.guarantee,
            self.fill_store,
            copy.deepcopy(rng),
            pilot_mean=self.pilot_mean,
        )


def compute_batch_sizes(count: int, item_size: int) -> list[int]:
    """Split `count` items of `item_size` elements into batches within `MAX_BATCH_ELEMENTS`."""
    batch_size = max(1, MAX_BATCH_ELEMENTS // item_size)
    return [min(batch_size, count - start) for start in range(0, count, batch_size)]


def reshape_by_chain(draws: Matrix, chain_count: int) -> Matrix:
    """Reshape draws × parameters to parameters × chains × complete iterations."""
    length = len(draws) // chain_count
    return draws[: length * chain_count].reshape(length, chain_count, draws.shape[1]).T
