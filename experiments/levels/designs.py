"""Small designs, each with a between-cluster factor `arm` and a within-cluster predictor."""

import zlib
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from scipy.special import expit

TRIAL_COUNT = 15
"""The trials in each row of a binomial design."""
UNEQUAL_SIZES = (3, 3, 6, 6, 9, 12, 18, 24, 45)


@dataclass(frozen=True)
class Design:
    """Clusters `g` are assigned to the arms in turn, and their rows to three times in turn.

    Each arm after the first adds `arm_effect` to η, and each later time adds `time_effect`.
    """

    response: str
    """gaussian, poisson, binary, binomial, negative_binomial or gamma."""
    description: str
    sizes: tuple[int, ...]
    """The rows in each cluster."""
    sd: float
    """The SD of the clusters' intercepts."""
    arm_effect: float
    time_effect: float
    intercept: float = 0.0
    arm_count: int = 2
    slope_sd: float = 0.0
    """If positive, time is numeric and has a random slope, uncorrelated with the intercept."""
    second_factor: tuple[str, int, float] | None = None
    """Whether a factor `h` is "crossed" or "nested", its levels in each cluster, and its SD."""
    dispersion: dict[str, float] = field(default_factory=dict)
    """The residual SD or the dispersion, under its name in `confint`."""

    @property
    def name(self) -> str:
        """The row label in the results."""
        return f"{self.response.replace('_', ' ').capitalize()}, {self.description}"

    @property
    def formula(self) -> str:
        """The true model."""
        response = f"cbind(y, {TRIAL_COUNT} - y)" if self.response == "binomial" else "y"
        random = "(time | g)" if self.slope_sd else "(1 | g)"
        return f"{response} ~ arm + time + {random}" + " + (1 | h)" * bool(self.second_factor)

    @property
    def options(self) -> dict[str, str]:
        """The arguments of `convlab.fit` that select the family."""
        if self.response == "gamma":
            return {"family": "gamma", "link": "log"}
        return {"family": "binomial" if self.response == "binary" else self.response}

    @property
    def fixef(self) -> np.ndarray:
        """The true coefficients: the intercept, those of `arm`, then those of `time`."""
        times = [1] if self.slope_sd else [1, 2]
        arms = [self.arm_effect] * (self.arm_count - 1)
        return np.array([self.intercept, *arms, *np.multiply(times, self.time_effect)])

    @property
    def variance_parameters(self) -> dict[str, float]:
        """The true SDs, correlation and dispersion, under their names in `confint`."""
        values = {"g.(Intercept)": self.sd}
        if self.slope_sd:
            values |= {"g.time.(Intercept)": 0.0, "g.time": self.slope_sd}
        if self.second_factor:
            values["h.(Intercept)"] = self.second_factor[2]
        return values | self.dispersion

    def simulate_data(self, replicate: int) -> pd.DataFrame:
        """Return the data set that the design's name and `replicate` determine."""
        rng = np.random.default_rng([zlib.crc32(self.name.encode()), replicate])
        cluster_count = len(self.sizes)
        g = np.repeat(np.arange(cluster_count), self.sizes)
        position = np.concatenate([np.arange(size) for size in self.sizes])
        arm, time = g % self.arm_count, position % 3 - bool(self.slope_sd)
        intercepts, slopes = rng.normal(size=(2, cluster_count))
        eta = self.intercept + self.arm_effect * (arm > 0) + self.sd * intercepts[g]
        eta += (self.time_effect + self.slope_sd * slopes[g]) * time
        data = {"g": g, "arm": np.array(list("ABC"))[arm]}
        data["time"] = time if self.slope_sd else np.array(list("ABC"))[time]
        if self.second_factor:
            relation, level_count, sd = self.second_factor
            data["h"] = h = position // 3 % level_count + (relation == "nested") * level_count * g
            eta += sd * rng.normal(size=h.max() + 1)[h]
        return pd.DataFrame(data | {"y": self._simulate_response(eta, rng)})

    def _simulate_response(self, eta: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        match self.response, *self.dispersion.values():
            case "gaussian", sigma:
                return rng.normal(eta, sigma)
            case "gamma", dispersion:
                return rng.gamma(1 / dispersion, dispersion * np.exp(eta))
            case "negative_binomial", dispersion:
                return rng.poisson(rng.gamma(1 / dispersion, dispersion * np.exp(eta)))
            case ("poisson",):
                return rng.poisson(np.exp(eta))
            case _:
                return rng.binomial(1 if self.response == "binary" else TRIAL_COUNT, expit(eta))


_UNIT = {"dispersion": {"Residual": 1.0}}
# fmt: off
DESIGNS = (
    Design("gaussian", "6 clusters of 9", (9,) * 6, 1.0, 2.5, 0.4, **_UNIT),
    Design("gaussian", "9 clusters of 3 to 45", UNEQUAL_SIZES, 0.5, 1.4, 0.25,
           arm_count=3, **_UNIT),
    Design("gaussian", "8 clusters of 6, slopes", (6,) * 8, 1.0, 2.0, 0.6, slope_sd=0.5, **_UNIT),
    Design("gaussian", "8 crossed with 5", (15,) * 8, 0.6, 1.2, 0.25,
           second_factor=("crossed", 5, 0.6), **_UNIT),
    Design("gaussian", "3 nested in each of 6", (9,) * 6, 0.7, 2.0, 0.4,
           second_factor=("nested", 3, 0.7), **_UNIT),
    Design("poisson", "8 clusters of 21", (21,) * 8, 0.8, 1.6, 0.07, 1.0),
    Design("poisson", "8 clusters of 9, SD 0.1", (9,) * 8, 0.1, 0.4, 0.15, 1.0),
    Design("poisson", "9 clusters of 3 to 45", UNEQUAL_SIZES, 0.5, 1.2, 0.1, 1.0, arm_count=3),
    Design("poisson", "10 clusters of 6, slopes", (6,) * 10, 0.5, 0.9, 0.3, 1.5, slope_sd=0.3),
    Design("binary", "8 clusters of 21", (21,) * 8, 0.8, 1.8, 0.5, -1.4),
    Design("binary", "30 clusters of 3", (3,) * 30, 1.0, 1.5, 0.7, -1.4),
    Design("binomial", "6 clusters of 3", (3,) * 6, 0.7, 1.8, 0.4, -1.3),
    Design("negative_binomial", "8 clusters of 12", (12,) * 8, 0.5, 1.1, 0.2, 1.5,
           dispersion={"dispersion": 0.4}),
    Design("gamma", "6 clusters of 6", (6,) * 6, 0.4, 1.1, 0.25, dispersion={"dispersion": 0.25}),
)
# fmt: on
