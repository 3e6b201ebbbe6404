"""The record of the points that an optimizer evaluated on a model."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from convlab.arrays import Vector
from convlab.covariance.evaluation import SpectralParameters
from convlab.models.likelihood.base import Likelihood
from convlab.optimizers import Problem
from convlab.optimizers.objective import Evaluation


@dataclass(eq=False)
class Trace:
    """Every evaluation of the deviance that an optimizer requested."""

    likelihood: Likelihood
    iterates: list[SpectralParameters | Vector] = field(default_factory=list)
    """Batches of points, or single parameter vectors."""
    deviances: list[float] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.deviances)

    def record_parameters(self, parameters: Vector, deviance: float) -> float:
        """Append one evaluation by a bounded optimizer, and return its `deviance`."""
        self.iterates.append(parameters)
        self.deviances.append(deviance)
        return deviance

    def record_evaluation(self, evaluation: Evaluation) -> None:
        """Append every member of a batch."""
        self.iterates.append(evaluation.point)
        self.deviances += evaluation.value.tolist()

    def to_frame(self) -> pd.DataFrame:
        """Return the deviance and the parameters, with a row for each evaluation."""
        convert, names = self.likelihood.convert_to_parameters, self.likelihood.parameter_names
        rows = [convert(x) if isinstance(x, SpectralParameters) else x for x in self.iterates]
        frame = pd.DataFrame(np.vstack([np.empty((0, len(names))), *rows]), columns=list(names))
        frame.insert(0, "deviance", self.deviances, allow_duplicates=True)
        return frame.rename_axis("evaluation")


@dataclass(frozen=True, kw_only=True)
class ModelProblem(Problem):
    """A `Problem` that is a model's deviance, which gives `Newton` access to the likelihood."""

    trace: Trace
