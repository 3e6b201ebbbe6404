import json

import pandas as pd
import pytest

import convlab
from convlab.study.directory import open_directory, write_fit_table
from convlab.study.plan import make_plan
from convlab.study.record import compute_source_digest, make_record
from convlab.study.settings import read_study
from tests.study.helpers import build_plan, make_study


def build_record(**changes):
    study, base_directory = read_study(make_study(**changes))
    return make_record(study, make_plan(study, base_directory))


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.glob("[!.]*")}


@pytest.fixture
def directory(tmp_path):
    plan = build_plan({})
    with open_directory(tmp_path, build_record()) as journal:
        journal.add_row(
            plan.get_fit_labels(300, 1, 0) | {"outcome": "error", "error": "=1+1", "gap": -1.5}
        )
        journal.add_row(
            plan.get_fit_labels(100, 1, 1) | {"outcome": "ok", "message": "NA", "max_gradient": 1}
        )
    return tmp_path


def make_modified_table():
    table = convlab.datasets.load("Penicillin")
    table.loc[0, "diameter"] += 1
    return table


@pytest.mark.parametrize(
    "changes",
    [
        {"seed": 1},
        {"sizes": [100]},
        {"optimizers": ["newton", {"name": "bobyqa", "x_tolerance": 0.1}]},
        {"data": {"source": "resample", "table": make_modified_table()}},
    ],
)
def test_different_study_is_rejected_without_writing(directory, changes):
    before = read_files(directory)
    with pytest.raises(convlab.ConvlabError, match=f"different study.*{next(iter(changes))}"):
        convlab.study.run(make_study(**changes), directory)
    assert read_files(directory) == before


def test_function_fingerprint_includes_captured_values():
    def get_settings(scale):
        data = {"source": "function", "function": lambda size, rng: scale * size}
        return build_record(data=data)["settings"]

    assert get_settings(1) == get_settings(1) != get_settings(2)


@pytest.mark.parametrize("name", ["fits.csv", "report.html", "study.json", ".lock"])
def test_directory_with_user_files_is_rejected(tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(convlab.ConvlabError, match=r"not an empty directory|not the record"):
        convlab.study.run(make_study(), tmp_path)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {name: "mine"}


def test_user_report_in_study_directory_is_rejected_before_fitting(directory):
    (directory / "report.html").write_text("mine")
    with pytest.raises(convlab.ConvlabError, match=r"report\.html"):
        convlab.study.run(make_study(), directory)
    assert (directory / "report.html").read_text() == "mine"
    assert len(convlab.study.load(directory)) == 2


def test_hidden_user_files_are_preserved(tmp_path):
    paths = [tmp_path / name for name in (".gitignore", ".study.json.part", ".fits.csv.part")]
    for path in paths:
        path.write_text("mine")
    with open_directory(tmp_path, build_record()):
        write_fit_table(convlab.study.load(tmp_path), tmp_path)
    assert [path.read_text() for path in paths] == ["mine"] * 3


def test_reopening_removes_only_retryable_rows(tmp_path):
    plan = build_plan({})
    with open_directory(tmp_path, build_record()) as journal:
        for replicate, outcome in enumerate(["ok", "fault", "error", "crash", "timeout"], start=1):
            journal.add_row(plan.get_fit_labels(100, replicate, 0) | {"outcome": outcome})
    assert len(convlab.study.load(tmp_path)) == 5
    with open_directory(tmp_path, build_record()) as journal:
        assert len(journal.rows) == 3
    assert convlab.study.load(tmp_path)["outcome"].tolist() == ["ok", "error", "timeout"]


@pytest.mark.parametrize(
    ("name", "affects_fits"),
    [("new_package/nested/kernel.py", True), ("study/server.R", True), ("report/page.py", False)],
)
def test_source_digest_covers_all_but_excluded_packages(tmp_path, name, affects_fits):
    path = tmp_path / name
    path.parent.mkdir(parents=True)
    path.write_text("x = 1")
    original_digest = compute_source_digest(tmp_path)
    path.write_text("x = 2")
    assert (compute_source_digest(tmp_path) != original_digest) == affects_fits


def test_locked_directory_is_rejected(directory):
    with (
        open_directory(directory, build_record()),
        pytest.raises(convlab.ConvlabError, match="Another run"),
    ):
        convlab.study.run(make_study(), directory)


def test_other_versions_load_but_do_not_resume(directory):
    record = json.loads((directory / "study.json").read_text())
    record["versions"]["scipy"] = "0.1"
    (directory / "study.json").write_text(json.dumps(record))
    assert convlab.study.load(directory)["size"].tolist() == [100, 300]
    with pytest.raises(convlab.ConvlabError, match="other code: it differs in scipy"):
        convlab.study.run(make_study(), directory)
    (directory / "study.json").write_text(json.dumps(record | {"format": 3}))
    with pytest.raises(convlab.ConvlabError, match="format 3"):
        convlab.study.load(directory)


def test_truncated_journal_line_is_dropped(directory):
    with (directory / "journal.jsonl").open("a") as file:
        file.write('{"model": "dia')
    with open_directory(directory, build_record()) as journal:
        assert journal.add_row(build_plan({}).get_fit_labels(100, 2, 0))
        assert not journal.add_row(build_plan({}).get_fit_labels(300, 1, 0))
    assert len(convlab.study.load(directory)) == 3


def test_calibration_reads_journal_of_unfinished_study(directory):
    write_fit_table(convlab.study.load(directory)[:1], directory)
    assert convlab.study.calibrate(directory).counts["fits"] == 2


def test_table_without_journal_is_not_overwritten(directory):
    write_fit_table(convlab.study.load(directory), directory)
    (directory / "journal.jsonl").unlink()
    with pytest.raises(convlab.ConvlabError, match="cannot be resumed"):
        convlab.study.run(make_study(), directory)
    with pytest.raises(convlab.ConvlabError, match="no journal"):
        convlab.study.load(directory)
    assert convlab.study.calibrate(directory).counts["fits"] == 2


@pytest.mark.parametrize(("optimizer", "message"), [("newton", "repeats"), ("mine", "'mine'")])
def test_duplicate_or_unknown_journal_rows_are_rejected(directory, optimizer, message):
    with (directory / "journal.jsonl").open("a") as file:
        print(
            json.dumps(build_plan({}).get_fit_labels(300, 1, 0) | {"optimizer": optimizer}),
            file=file,
        )
    with pytest.raises(convlab.ConvlabError, match=message):
        convlab.study.load(directory)


def test_csv_escapes_spreadsheet_formulas(directory):
    fits = convlab.study.load(directory)
    write_fit_table(fits, directory)
    cells = pd.read_csv(directory / "fits.csv", dtype=str, keep_default_na=False)
    assert (cells["error"][1], cells["gap"][1]) == ("'=1+1", "-1.5")
    assert (fits["error"][1], fits["message"][0]) == ("=1+1", "NA")


@pytest.mark.parametrize("has_digest", [True, False])
def test_only_unmodified_fit_table_is_replaced(directory, has_digest):
    path, fits = directory / "fits.csv", convlab.study.load(directory)
    write_fit_table(fits, directory)
    if not has_digest:
        (directory / ".convlab-fits.sha256").unlink()
    original = path.read_bytes()
    pd.read_csv(path).assign(notes="mine").to_csv(path, index=False)
    before = read_files(directory)
    with pytest.raises(convlab.ConvlabError, match=r"fits\.csv was modified"):
        convlab.study.run(make_study(), directory)
    with pytest.raises(convlab.ConvlabError, match=r"fits\.csv was modified"):
        write_fit_table(fits, directory)  # an edit during the run
    assert read_files(directory) == before

    path.write_bytes(original)
    with open_directory(directory, build_record()) as journal:
        journal.add_row(build_plan({}).get_fit_labels(100, 2, 0) | {"outcome": "ok"})
    write_fit_table(convlab.study.load(directory), directory)
    assert len(pd.read_csv(path)) == 3
