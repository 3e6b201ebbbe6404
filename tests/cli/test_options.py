"""A command's options have the names and defaults of the functions behind it."""

import inspect
import re
from importlib import import_module

import pytest

import convlab
from convlab.cli import main
from convlab.cli.options import ModelOptions


def get_defaults(*functions):
    parameters = (each for f in functions for each in inspect.signature(f).parameters.values())
    return {each.name: each.default for each in parameters if each.default is not each.empty}


def find_differences(options, arguments):
    """Return the shared names whose defaults differ. None and () mean an omitted option."""
    shared = options.keys() & arguments.keys()
    assert len(shared) > 1
    return [name for name in shared if options[name] not in (arguments[name], None, ())]


@pytest.mark.parametrize(
    ("name", "functions"),
    [
        ("fit", [convlab.fit, convlab.Fit.summary, convlab.Fit.bootstrap]),
        ("check", [convlab.check]),
        ("bayes", [convlab.bayes.sample, convlab.bayes.Posterior.to_dict]),
        ("study", [convlab.study.run]),
        ("calibrate", [convlab.study.calibrate]),
    ],
)
def test_command_defaults_match_function_defaults(name, functions):
    command = getattr(import_module(f"convlab.cli.{name}"), name)
    assert find_differences(get_defaults(command), get_defaults(*functions)) == []


def test_model_options_match_model_and_read_table_arguments():
    options, arguments = get_defaults(ModelOptions), get_defaults(convlab.Model, convlab.read_table)
    assert options.keys() == arguments.keys() - {"formula"}
    assert find_differences(options, arguments) == []


@pytest.mark.parametrize(
    ("name", "option", "function"),
    [
        ("agree", "tolerance", convlab.study.agree),
        ("agree", "starts", convlab.study.agree),
        ("fit", "replicates", convlab.Fit.bootstrap),
    ],
)
def test_help_reports_default_of_omitted_option(name, option, function, capsys):
    main([name, "--help"])
    text = " ".join(capsys.readouterr().out.replace("│", " ").split())
    quoted = re.search(rf"--{option} .*?default(?::| is) ([\d.]*\d)", text)[1]
    assert float(quoted) == get_defaults(function)[option]
