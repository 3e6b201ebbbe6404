import os
import re
import shutil
import time

import numpy as np
import pandas as pd
import pytest

import convlab
from convlab.cli import main
from convlab.output import write_atomically
from convlab.report.calibration import check_calibration_directory
from convlab.report.study import check_report_directory, write_report
from convlab.report.study.output_directory import OutputDirectory
from tests.study.synthetic_fits import make_synthetic_fits

FITS = make_synthetic_fits(reps=4)[["log10size", "rep", "optimizer", "theta_a", "best_a"]]
CHECK_BY_REPORT = {"calibration": check_calibration_directory, "report": check_report_directory}


def read_files(directory):
    paths = filter(lambda path: path.is_file(), directory.rglob("*"))
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


@pytest.fixture
def directory(tmp_path):
    return OutputDirectory(tmp_path, "report", r"[abc]\.txt")


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    root = tmp_path_factory.mktemp("reports")
    write_report(FITS, root / "report", "<Title> & more", {})
    fits = FITS.assign(max_gradient=np.arange(len(FITS)))
    convlab.study.calibrate(fits).write(root / "calibration")
    return root


def copy_report(reports, report_name, destination, has_manifest):
    shutil.copytree(reports / report_name, destination, dirs_exist_ok=True)
    if not has_manifest:  # as written by version 0.1.0
        (destination / f".convlab-{report_name}.json").unlink()


def test_rerun_replaces_own_files_deletes_stale_ones_and_keeps_others(directory, tmp_path):
    (tmp_path / "notes.txt").write_bytes(b"user")
    directory.write({"a.txt": b"old", "b.txt": b"old"})
    directory.write({"a.txt": b"new"})
    files = read_files(tmp_path)
    del files[".convlab-report.json"]
    assert files == {"a.txt": b"new", "notes.txt": b"user"}


@pytest.mark.parametrize("name", ["a.txt", "b.txt", "c.txt", "other.txt", ".convlab-report.json"])
def test_conflict_with_user_file_changes_nothing(directory, tmp_path, name):
    directory.write({"a.txt": b"old", "b.txt": b"old"})
    (tmp_path / name).write_bytes(b"user")
    original = read_files(tmp_path)
    with pytest.raises(convlab.ConvlabError, match=name):
        directory.write({"a.txt": b"new", "c.txt": b"new", "other.txt": b"new"})
    assert read_files(tmp_path) == original


@pytest.mark.skipif(os.name != "posix", reason="needs symbolic links")
@pytest.mark.parametrize("target_name", ["saved.txt", "absent.txt"])
def test_symbolic_link_in_place_of_output_is_a_conflict(directory, tmp_path, target_name):
    directory.write({"a.txt": b"old"})
    (tmp_path / "a.txt").rename(tmp_path / "saved.txt")
    (tmp_path / "a.txt").symlink_to(target_name)
    with pytest.raises(convlab.ConvlabError, match=r"a\.txt"):
        directory.write({"a.txt": b"new"})


def test_read_only_output_is_refused_before_any_write(directory, tmp_path, monkeypatch):
    directory.write({"a.txt": b"old", "b.txt": b"old"})
    original = read_files(tmp_path)
    # No mode stops the superuser, so the permission is simulated.
    monkeypatch.setattr(os, "access", lambda path, mode: path.name != "b.txt")
    with pytest.raises(convlab.ConvlabError, match=r"b\.txt cannot be written"):
        directory.write({"a.txt": b"new"})
    assert read_files(tmp_path) == original


def test_interrupted_write_can_be_repeated(directory, tmp_path, monkeypatch):
    def interrupt_second_file(path, content):
        if path.name == "b.txt":
            raise KeyboardInterrupt
        write_atomically(path, content)

    directory.write({"a.txt": b"first", "b.txt": b"first"})
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(f"{OutputDirectory.__module__}.write_atomically", interrupt_second_file)
        directory.write({"a.txt": b"second", "b.txt": b"second"})
    directory.write({"a.txt": b"third", "b.txt": b"third"})
    assert (tmp_path / "a.txt").read_bytes() == (tmp_path / "b.txt").read_bytes() == b"third"


@pytest.mark.parametrize("has_manifest", [True, False])
@pytest.mark.parametrize("report_name", CHECK_BY_REPORT)
def test_each_edited_report_file_is_a_conflict(reports, tmp_path, report_name, has_manifest):
    copy_report(reports, report_name, tmp_path, has_manifest)
    check_directory = CHECK_BY_REPORT[report_name]
    check_directory(tmp_path)
    files = {name: data for name, data in read_files(tmp_path).items() if name[0] != "."}
    assert len(files) > 8
    for name, content in files.items():
        for edited_content in (b"user", content + b"user\n"):
            (tmp_path / name).write_bytes(edited_content)
            # Without its page, no file of a report that has no manifest is recognized.
            expected = "modified" if name.endswith(".html") else f": {re.escape(name)}\\. "
            with pytest.raises(convlab.ConvlabError, match=expected):
                check_directory(tmp_path)
        (tmp_path / name).write_bytes(content)


def test_table_newer_than_page_without_manifest_is_a_conflict(reports, tmp_path):
    copy_report(reports, "report", tmp_path, has_manifest=False)
    os.utime(tmp_path / "tables/outcomes.csv", (time.time() + 3600,) * 2)
    with pytest.raises(convlab.ConvlabError, match=r"tables/outcomes\.csv"):
        write_report(FITS, tmp_path, "Second", {})


def test_report_without_manifest_is_replaced(reports, tmp_path):
    copy_report(reports, "report", tmp_path, has_manifest=False)
    (tmp_path / "figures/estimates_annotated.png").write_bytes(b"user")
    write_report(FITS[["log10size", "optimizer"]].assign(gap=0.0), tmp_path, "Second", {})
    assert (tmp_path / "findings.txt").read_text("utf-8").startswith("Second")
    images = {path.name for path in tmp_path.glob("figures/*.png")}
    assert images == {"estimates_annotated.png", "off_consensus.png"}


@pytest.mark.parametrize("output_name", [".", "rates.csv", "rates.csv/below"])
def test_calibrate_refuses_before_reading_its_input(tmp_path, monkeypatch, capsys, output_name):
    monkeypatch.chdir(tmp_path)
    pd.DataFrame({"unusable": [1]}).to_csv("rates.csv")
    (tmp_path / "roc.png").write_bytes(b"user")
    original = read_files(tmp_path)
    assert main(["calibrate", "rates.csv", "--out", output_name]) == 2
    assert re.search("rates.csv, roc.png|rates.csv is not a directory", capsys.readouterr().err)
    assert read_files(tmp_path) == original
