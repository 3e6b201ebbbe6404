"""A study's report: its findings, tables and figures, and one HTML page with all of them."""

from convlab.report.study.study_report import check_report_directory, write_report

__all__ = ["check_report_directory", "write_report"]
