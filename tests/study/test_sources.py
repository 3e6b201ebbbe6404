import numpy as np
import pytest

import convlab
from tests.study.helpers import PENICILLIN, build_plan, make_study


def test_resampled_frequencies_equal_expanded_rows():
    table = convlab.datasets.load("Penicillin")
    table.loc[::10, "diameter"] = np.nan
    plan = build_plan({"data": {"source": "resample", "table": table}})
    sample = plan.draw_sample(200, 1)
    model = sample.build_model(plan.models[0])
    order = sample.compute_row_order(model)
    assert sample.counts.sum() == 200 > len(order) == model.likelihood.observation_count
    assert (np.diff(order.astype(int)) < 0).sum() > 50
    expanded = convlab.Model(PENICILLIN, table.iloc[model.design.rows[order]])
    assert model.deviance([1, 2]) == pytest.approx(expanded.deviance([1, 2]), abs=1e-9)


def test_sample_depends_only_on_seed_size_and_replicate():
    counts = build_plan({}).draw_sample(300, 2).counts
    assert (
        counts == build_plan({"sizes": [300], "replicates": 9}).draw_sample(300, 2).counts
    ).all()
    assert (counts != build_plan({}).draw_sample(300, 1).counts).any()
    assert (counts != build_plan({"seed": 1}).draw_sample(300, 2).counts).any()


def test_resampled_groups_and_nested_levels_are_relabeled():
    table = convlab.datasets.load("Pastes")
    table["barrel"] = table["batch"].astype(str) + table["cask"].astype(str)
    formula = "strength ~ (1 | batch) + (1 | barrel) + (1 | cask)"
    data = {"source": "resample", "table": table, "group": "batch"}
    drawn = build_plan({"data": data, "models": [{"formula": formula}]}).draw_sample(50, 1).table
    assert drawn[["batch", "barrel", "cask"]].nunique().tolist() == [50, 150, 3]
    batches = set(table.groupby("batch", observed=True)["strength"].agg(tuple))
    assert set(drawn.groupby("batch")["strength"].agg(tuple)) <= batches


@pytest.mark.parametrize(
    ("family", "dispersion"),
    [
        ("gaussian", 4.0),
        ("binomial", None),
        ("poisson", None),
        ("negative_binomial", 0.3),
        ("gamma", 0.2),
    ],
)
def test_large_simulation_recovers_parameters(family, dispersion):
    data = {"source": "simulate", "layout": {"id": 4, "t": list(range(30))}, "group": "id"}
    data |= {"theta": [0.6], "fixef": {"t": -0.03, "(Intercept)": 1}, "dispersion": dispersion}
    model = {"formula": "y ~ t + (1 | id)", "family": family}
    model["link"] = "log" if family == "gamma" else None
    plan = build_plan({"data": data, "models": [model]})
    fit = convlab.diagnose(plan.draw_sample(400, 1).build_model(plan.models[0])).verdict.estimate
    assert fit.n_observations == 12_000
    assert (abs(fit.fixef - [1, -0.03]) < 4 * fit.se).all()
    assert fit.theta.iloc[0] == pytest.approx(0.6, rel=0.17)
    assert fit.dispersion == pytest.approx(dispersion or 1, rel=0.12)


def test_simulation_grows_rows_per_group():
    plan = build_plan({"data": {"source": "simulate", "table": "Penicillin"}})
    sample = plan.draw_sample(14_400, 1)
    assert set(sample.table.groupby("plate", observed=True).size()) == {600}
    fit = convlab.diagnose(sample.build_model(plan.models[0])).verdict.estimate
    assert fit.dispersion == pytest.approx(0.3024, rel=0.05)


def build_frequency_plan(**data):
    """Return Penicillin with frequencies of 0, 1 and 5, and a plan that uses it."""
    table = convlab.datasets.load("Penicillin")
    table["n"] = np.random.default_rng(0).choice([0, 1, 5], len(table))
    models = [{"formula": PENICILLIN, "frequencies": "n"}]
    return table, build_plan({"data": {"table": table, **data}, "models": models})


def test_resampling_is_proportional_to_frequencies():
    table, plan = build_frequency_plan(source="resample")
    proportions = plan.draw_sample(10**9, 1).build_model(plan.models[0]).design.frequencies / 1e9
    np.testing.assert_allclose(
        proportions, table["n"][table["n"] > 0] / table["n"].sum(), rtol=0.005
    )


def test_resampled_groups_keep_frequencies():
    _, plan = build_frequency_plan(source="resample", group="plate")
    sample = plan.draw_sample(30, 1)
    model = sample.build_model(plan.models[0])
    assert np.bincount(sample.compute_row_order(model)).tolist() == [
        n for n in sample.table["n"] if n
    ]


def test_simulation_expands_frequencies():
    table, plan = build_frequency_plan(source="simulate")
    sample = plan.draw_sample(table["n"].sum(), 1)
    assert sample.table["plate"].tolist() == table["plate"].repeat(table["n"]).tolist()
    assert (
        len(set(sample.response)) == sample.build_model(plan.models[0]).likelihood.observation_count
    )


def test_unresolvable_annotation_is_rejected_before_directory_is_created(tmp_path):
    def make_table(size: int, rng: Generator) -> Table:  # noqa: F821
        return {"y": rng.normal(size=size), "g": np.arange(size) % 5}

    data, models = {"source": "function", "function": make_table}, [{"formula": "y ~ (1 | g)"}]
    plan = build_plan({"data": data, "models": models})
    assert plan.draw_sample(20, 1).build_model(plan.models[0]).likelihood.observation_count == 20
    with pytest.raises(convlab.ConvlabError, match=r"'Generator'.*in quotes"):
        convlab.study.run(make_study(data=data, models=models), tmp_path / "out")
    assert not (tmp_path / "out").exists()
