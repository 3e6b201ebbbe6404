import json

import pandas as pd
import pytest

from convlab.cli import main
from tests.study.synthetic_fits import make_synthetic_fits

FITS = make_synthetic_fits(bad_share=0.6).filter(regex="^(?!min_eig|max_[sm]|one_step)")


def test_calibrate_writes_report_and_rerun_deletes_stale_figure(tmp_path, capsys):
    FITS.to_csv(tmp_path / "fits.csv", index=False)
    assert main(["calibrate", str(tmp_path), "--json", "--rule", "max_gradient / rows > 1e-7"]) == 0
    rates = {row["rule"]: row for row in json.loads(capsys.readouterr().out)["rates"]}
    custom_rule = rates["max_gradient / rows > 1e-7"]
    assert (custom_rule["caught"], custom_rule["false_alarms"]) == (
        (FITS["theta_a"] > 2.02).sum(),
        0,
    )
    output_directory = tmp_path / "calibration"
    assert (output_directory / "calibration.html").read_text("utf-8").count("<img") == 3
    assert len(pd.read_csv(output_directory / "rates_by_optimizer.csv")) == 3 * len(rates)

    assert (
        main(["calibrate", str(tmp_path), "--only", "optimizer=bobyqa", "--only", "rows=100"]) == 0
    )
    assert "Too few bad fits" in capsys.readouterr().out
    assert not (output_directory / "roc.png").exists()


@pytest.mark.parametrize(("options", "message"), [([], "no study"), (["--only", "x"], "COLUMN=")])
def test_bad_input_exits_2(tmp_path, capsys, options, message):
    assert main(["calibrate", str(tmp_path), *options]) == 2
    assert message in capsys.readouterr().err
