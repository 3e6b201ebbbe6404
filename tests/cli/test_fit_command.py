import json
import os
import signal
import subprocess
import sys

import pytest

import convlab
from convlab.cli import COMMANDS, main

SLEEP_COMMAND = ["fit", "sleepstudy", "Reaction ~ Days + (Days | Subject)"]
PROGRAM = [sys.executable, "-m", "convlab.cli"]


def parse_strict_json(text):
    return json.loads(text, parse_constant=lambda token: pytest.fail(f"{token} is not JSON"))


def test_json_values_match_lme4(capsys):
    assert main([*SLEEP_COMMAND, "--json", "--tests", "3", "--intervals", "profile"]) == 0
    result = parse_strict_json(capsys.readouterr().out)
    assert result["deviance"] == pytest.approx(1743.628, abs=1e-3)
    assert result["se"] == pytest.approx({"(Intercept)": 6.825, "Days": 1.546}, abs=1e-3)
    assert result["anova"]["Days"]["statistic"] == pytest.approx(45.853, abs=1e-3)
    assert result["confint"]["Days"]["lower"] == pytest.approx(7.359, abs=1e-3)
    assert result["verdict"]["ok"] is True


def test_model_options_reach_the_model(capsys):
    formula = "incidence / size ~ period + (1 | herd)"
    flags = "--family binomial --link probit --weights size --contrasts period=sum --quadrature 5"
    flags += " --information expected"
    assert main(["fit", "cbpp", formula, "--json", *flags.split()]) == 0
    result = parse_strict_json(capsys.readouterr().out)
    options = {"family": "binomial", "link": "probit", "weights": "size", "quadrature": 5}
    options["information"] = "expected"
    fit = convlab.fit(formula, convlab.read_table("cbpp"), contrasts={"period": "sum"}, **options)
    assert result["fixef"] == fit.fixef.to_dict()
    assert result["coefficients"] == fit.coefficients().to_dict("index")


def test_ml_option_prints_log_likelihood(capsys):
    main([*SLEEP_COMMAND, "--ml"])
    assert "-2 log-likelihood: 1751.94" in capsys.readouterr().out


def test_bootstrap_intervals_are_seeded(capsys):
    def compute_interval(seed):
        main(
            [
                *SLEEP_COMMAND,
                "--json",
                "--intervals",
                "bootstrap",
                "--replicates",
                "50",
                "--seed",
                seed,
            ]
        )
        result = parse_strict_json(capsys.readouterr().out)
        assert sum(result["replicates"].values()) == 50
        return result["confint"]["Days"]

    assert compute_interval("1") == compute_interval("1") != compute_interval("2")


def test_nonconverged_fit_exits_1_without_duplicate_warning(capsys):
    formula = "size ~ Time * treat + (Time | tree)"
    assert main(["fit", "Sitka89", formula, "--optimizer", "bobyqa"]) == 1
    captured = capsys.readouterr()
    assert "Not converged" in captured.out and "Witness" in captured.out
    assert captured.err == ""


@pytest.mark.parametrize("values", ["1 1 2 2 5 5", "3 3 3 3 3 3"])
def test_no_optimum_exits_1_with_json(tmp_path, capsys, values):
    rows = [f"{y},{g}" for y, g in zip(values.split(), "aabbcc", strict=True)]
    (tmp_path / "flat.csv").write_text("\n".join(["y,g", *rows]))
    assert main(["fit", str(tmp_path / "flat.csv"), "y ~ (1 | g)", "--json"]) == 1
    assert parse_strict_json(capsys.readouterr().out)["verdict"]["status"] == "no_optimum"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["fit", "absent.csv", "y ~ (1 | g"], "^"),
        (["fit", "absent.csv", "y ~ (1 | g)"], "no such file"),
        (["fit", "sleepstudy", "`[/b]` ~ (1 | Subject)"], "[/b]"),
        (["fit", "sleepstudy"], "FORMULA"),
        (["[bold]fit"], "[bold]fit"),
        ([*SLEEP_COMMAND, "--optimiser", "x"], "--optimiser"),
        ([*SLEEP_COMMAND, "--tolerance", "-1"], "tolerance"),
        ([*SLEEP_COMMAND, "--level", "95"], "level"),
        ([*SLEEP_COMMAND, "--contrasts", "sum"], "FACTOR=KIND"),
        ([*SLEEP_COMMAND, "--contrasts", "a=sum", "--contrasts", "a=poly"], "names a twice"),
        ([*SLEEP_COMMAND, "--intervals", "profile", "--seed", "1"], "--intervals bootstrap"),
        ([*SLEEP_COMMAND, "--sheet", "first"], "have sheets"),
        ([*SLEEP_COMMAND, "--report", "absent/out.html"], "cannot be written"),
        ([*SLEEP_COMMAND, "--report", "out.pdf"], "ends in .html"),
        ([*SLEEP_COMMAND, "--start", "1", "0"], "needs 3 values"),
        ([*SLEEP_COMMAND[:2], "Reaction", "~", "Days"], "in quotes"),
        (["check", "sleepstudy"], "give a formula"),
        (["check", *SLEEP_COMMAND[1:], "--sd", "24", "6", "--sigma", "25"], "also needs corr"),
        (["calibrate", "penicillin"], "no directory or file"),
    ],
)
def test_bad_input_exits_2(capsys, arguments, message):
    assert main(arguments) == 2
    captured = capsys.readouterr()
    assert message in captured.err and captured.out == ""


def test_restart_from_witness_converges(capsys):
    command = ["fit", "Sitka89", "size ~ Time * treat + (Time | tree)", "--optimizer", "bobyqa"]
    assert main([*command, "--json"]) == 1
    witness = parse_strict_json(capsys.readouterr().out)["verdict"]["witness"]
    assert main([*command, "--start", *map(str, witness.values())]) == 0
    assert main([*command, "--start", *(f"{name}={x}" for name, x in witness.items())]) == 0


@pytest.mark.skipif(os.name != "posix", reason="needs symbolic links")
@pytest.mark.parametrize("input_name", ["sleep.csv", "~/sleep.csv"])
@pytest.mark.parametrize(
    "output_options",
    [
        ["fit", "--report", "./sleep.csv"],
        ["fit", "--report", "link.html"],
        ["check", "--theta", "1,0,0.2", "--plot", "link.png"],
    ],
)
def test_output_never_replaces_input(tmp_path, monkeypatch, capsys, input_name, output_options):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    data_path = tmp_path / "sleep.csv"
    convlab.datasets.load("sleepstudy").to_csv(data_path)
    original = data_path.read_bytes()
    for name in ("link.html", "link.png"):
        (tmp_path / name).symlink_to(data_path)
    command, *options = output_options
    assert main([command, input_name, SLEEP_COMMAND[2], *options]) == 2
    assert "is the input file" in capsys.readouterr().err
    assert data_path.read_bytes() == original


def test_help_lists_every_command(capsys):
    assert main(["--help"]) == 0
    assert set(COMMANDS) <= set(capsys.readouterr().out.split())


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX pipes")
def test_closed_pipe_exits_141_without_message():
    reader, writer = os.pipe()
    os.close(reader)
    process = subprocess.run([*PROGRAM, "datasets"], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (process.returncode, process.stderr) == (141, b"")


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
@pytest.mark.parametrize(
    "statement",
    ["time.sleep(600)", "hashlib.pbkdf2_hmac('sha512', b'', b'', 2**31 - 1)"],
    ids=["in Python", "in compiled code"],
)
def test_sigint_exits_130(statement):
    script = f"""
import hashlib, signal, sys, time, convlab.cli, convlab.cli.datasets
signal.signal(signal.SIGINT, signal.default_int_handler)
def datasets():
    print(flush=True); {statement}
sys.modules["convlab.cli.datasets"].datasets = datasets
sys.exit(convlab.cli.main())
"""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script, "datasets"], **pipes) as process:
        try:
            process.stdout.readline()
            with pytest.raises(subprocess.TimeoutExpired):
                process.wait(0.2)
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == 130
            assert b"Traceback" not in process.stderr.read()
        finally:
            process.kill()


def test_unencodable_character_is_escaped(tmp_path):
    data = convlab.datasets.load("Dyestuff").assign(kind=["a", "ë"] * 15)
    data.to_csv(tmp_path / "dye.csv")
    arguments = [*PROGRAM, "fit", tmp_path / "dye.csv", "Yield ~ kind + (1 | Batch)"]
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    assert rb"kind\xeb" in subprocess.check_output(arguments, env=environment)
