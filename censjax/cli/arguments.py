"""The commands and their options. Each flag is the Python option of the same name, which checks its value."""

import argparse
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, NoReturn

import censjax
from censjax.cli.output import FORMATS


class Option(NamedTuple):
    """A flag, with the function that reads its text. A switch has no `metavar`."""

    metavar: str | None
    help: str
    read: Callable[[str], Any] = str


def _number_or_word(text: str) -> Any:
    for kind in (int, float):
        with suppress(ValueError):
            return kind(text)
    return text


def _words(text: str) -> list[str]:
    return [word.strip() for word in text.split(",")]


def _numbers(text: str) -> Any:
    return [_number_or_word(word) for word in _words(text)] if "," in text else _number_or_word(text)


def _line_numbers(text: str) -> list[int]:
    if not re.fullmatch(r"[0-9, ]*", text):
        raise argparse.ArgumentTypeError(f"expected line numbers such as 2,3, not {text!r}")
    return [int(number) for number in re.findall("[0-9]+", text)]


def _missing_codes(text: str) -> list[Any] | dict[str, list[Any]]:
    """`-9,99` for all variables, or `age=-9,99;income=-1` by column."""

    def codes(listed: str) -> list[Any]:
        return [_number_or_word(word) for word in _words(listed)]

    if "=" not in text:
        return codes(text)
    by_column: dict[str, list[Any]] = {}
    for name, _, listed in (part.rpartition("=") for part in text.split(";") if part.strip()):
        by_column.setdefault(name.strip(), []).extend(codes(listed))
    return by_column


def _bandwidth(text: str) -> Any:
    if "=" in text:
        return {
            name.strip(): _number_or_word(size) for name, _, size in (word.rpartition("=") for word in _words(text))
        }
    return _numbers(text)


FILE_OPTIONS = {
    "sheet": Option("NAME", "the sheet of a workbook"),
    "separator": Option("CHAR", "the character between cells, or tab", lambda text: "\t" if text == "tab" else text),
    "decimal": Option("CHAR", "the decimal mark: . or ,"),
    "encoding": Option("NAME", "the text's encoding, if not UTF-8"),
    "header_line": Option("N", "the line of the column names, counted from 1", int),
    "skip_lines": Option("N,...", "lines that are not data, such as units or totals", _line_numbers),
    "na_values": Option("TEXT,...", "the texts that mean missing, in place of NA, NaN, . and the like", _words),
}
_SAMPLE = {
    "subset": Option("CONDITION", "the subpopulation, such as 'age >= 65'; the design stays whole"),
    "weights": Option("COLUMN", "sampling weights"),
    "freq_weights": Option("COLUMN", "how many times each row was observed"),
    "cluster": Option("COLUMN,...", "cluster ids, which are nested in strata; or several ways to cluster", _words),
    "strata": Option("COLUMN", "stratum ids"),
    "replicate_weights": Option(
        "COLUMNS", "a pattern such as 'repwt*', or a list a,b,c", lambda text: text if "*" in text else _words(text)
    ),
    "replicate_type": Option("TYPE", "bootstrap, jackknife, brr or sdr (successive differences)"),
    "fay": Option("FACTOR", "Fay's factor for brr, such as 0.5", float),
    "replicate_scale": Option("X,...", "what multiplies each replicate's squared deviation", _numbers),
    "offset": Option("TERM", "a term whose coefficient is fixed at 1, such as 'log(years)' for a rate"),
    "missing_codes": Option("CODES", "values that mean missing: -9,99 or by column 'age=98,99;pay=-1'", _missing_codes),
}
_SINGLE_FIT = {
    "cov_type": Option("TYPE", "standard errors: robust (default), HC0, HC1 or hessian"),
    "allow_unconverged": Option(None, "report a fit that did not converge, instead of failing"),
}
_POOL = {
    "pool": Option("COLUMN", "numbers the imputed copies in the file, whose fits are pooled by Rubin's rules"),
}
_DEVICES = {"devices": Option("WHICH", "local, to share the work among this machine's devices")}
_SOLVER = {"solver": Option("NAME", "newton (default) or lbfgs")} | _DEVICES
_EQUATIONS = {
    "proxy": Option("TERMS", "the right side of the censored regressor's equation (default: the other regressors)"),
    "censoring": Option("TERMS", "the right side of the mixed model's censoring equation (default: the same)"),
}
_LAW = {
    "dist": Option("LAW", "the law of the hidden values: auto (default), normal, mixture, flexible or free"),
    "quantile": Option("Q", "the outcome's quantile (default for a censored one: 0.5, if enough rows allow)", float),
    "entry": Option("COLUMN", "the time at which each row comes under observation, for weibull and cox"),
    "components": Option("N", "the size of the mixture (default: chosen by the BIC)", int),
    "seed": Option("N", "the seed of the simulation for three or more hidden values (default: 0)", int),
    "regressor_variance": Option("TERMS", "the right side for the censored regressor's log standard deviation"),
    "error_variance": Option("TERMS", "the right side for the error's log standard deviation"),
}
_OUTCOME = {
    "family": Option("LAW", "the outcome's law: gaussian (default), logit, probit, poisson, weibull or cox"),
    "missing": Option("HOW", "a censored regressor that is missing: drop (default), or keep as missing at random"),
}
_PRACTICES = {
    "substitute": Option("VALUE", "the number or column that stands in for censored values", _number_or_word),
    "known_mean": Option("VALUE", "the mean of the hidden values, as a number or a column", _number_or_word),
    "assume": Option("WHAT", "what an estimate of that mean rests on: normal (default) or independent"),
    "mixture": Option(None, "add the mixture MLE"),
}
_MISSING = {"missing": Option("HOW", "the treatment of missing values: efficient (default), ipw or drop")}
_SMOOTHING = {
    "moments": Option("WHICH", "auto (default), linear for those of 2SLS, or conditional for the full restriction"),
    "response": Option("ON", "what response may depend on: observed (default) or exogenous"),
    "auxiliary": Option("COLUMN,...", "columns outside the model that predict response or missing values", _words),
    "nuisance": Option("HOW", "how response and missing values are predicted: auto (default), kernel or series"),
    "kernel": Option("NAME", "gaussian, epanechnikov, triangular or uniform"),
    "divergence": Option("NAME", "the inner problem: empirical (default), euclidean or exponential"),
    "bandwidth": Option("H", "auto (default), or in the variables' units: 0.5 or 0.5,2 or age=2,pay=0.5", _bandwidth),
    "anchors": Option(
        "N",
        "auto (default), a count, or none for the exact sum",
        lambda text: None if text.lower() == "none" else _number_or_word(text),
    ),
}
_STUDY = {
    "n": Option("N", "the rows in each sample (default: the study's own)", int),
    "reps": Option("N", "the replications (default: the study's own)", int),
    "seed": Option("N", "the random seed (default: 0)", int),
}


class Model(NamedTuple):
    """A command that fits a formula to a file."""

    help: str
    example: str
    groups: dict[str, dict[str, Option]]


MODELS = {
    "mle": Model(
        "fit a regression with a censored regressor, by maximum likelihood",
        'survey.dta "log(cons) ~ log(cens(wealth, lower=5000)) + age + C(region)" --weights wt',
        {"model": _OUTCOME | _LAW | _EQUATIONS | _SOLVER, "sample and errors": _SAMPLE | _SINGLE_FIT},
    ),
    "sel": Model(
        "fit a model with missing outcomes or endogenous regressors, by smoothed empirical likelihood",
        'wages.csv "lwage ~ exper + [IQ ~ KWW]" --output fit.json',
        {"model": _MISSING | _SMOOTHING | _SOLVER, "sample and errors": _SAMPLE | _SINGLE_FIT},
    ),
    "compare": Model(
        "fit every estimator that suits a formula, side by side",
        'survey.xlsx "y ~ cens(x, upper=100) + w" --output table.tex',
        {"with cens()": _OUTCOME | _EQUATIONS | _PRACTICES, "without cens()": _SMOOTHING | _SOLVER, "sample": _SAMPLE},
    ),
}


class _Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        # An option that is not given is not passed on, so the defaults are stated once, in Python.
        super().__init__(
            argument_default=argparse.SUPPRESS,
            allow_abbrev=False,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            **settings,
        )

    def parse_args(self, args: Any = None, namespace: Any = None) -> Any:
        # argparse takes a value such as -9,99 for a flag, unless an equals sign joins it to its own.
        words: list[str] = []
        for word in sys.argv[1:] if args is None else args:
            if words and re.fullmatch("--[a-z-]+", words[-1]) and re.match(r"-[0-9.]", word):
                word = f"{words.pop()}={word}"
            words.append(word)
        return super().parse_args(words, namespace)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"censjax: {message}. See {self.prog} --help.\n")


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="censjax", description=censjax.__doc__, epilog="For a command's options: censjax mle --help")
    parser.add_argument("--version", action="version", version=censjax.__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, model in MODELS.items():
        example = f"example:\n  censjax {name} {model.example}"
        command = commands.add_parser(name, help=model.help, description=model.help, epilog=example)
        command.add_argument("file", metavar="FILE", help="a CSV, TSV, Excel, Parquet, Stata, SAS or SPSS file")
        command.add_argument("formula", metavar="FORMULA", help="the model, in quotes")
        for title, options in (model.groups | {"reading the file": FILE_OPTIONS}).items():
            _add_options(command, title, options)
        if name != "compare":
            _add_options(command, "imputed data", _POOL)
        _add_output(command)

    replicate = commands.add_parser("replicate", help="reproduce a published table by simulation")
    studies = "missing_discrete, missing_continuous, censoring_efficiency or printed_likelihood"
    replicate.add_argument("name", metavar="NAME", help=studies)
    _add_options(replicate, "simulation", _STUDY)
    _add_output(replicate)
    commands.add_parser("demo", help="fit both estimators to public data")
    return parser


def flag(option: str) -> str:
    return "--" + option.replace("_", "-")


def in_flags(message: str) -> str:
    """Spell the options that a message names, such as `skip_lines=[7]`, as they are typed in a shell."""
    names = {name for model in MODELS.values() for group in model.groups.values() for name in group} | {*FILE_OPTIONS}

    def respelled(match: re.Match[str]) -> str:
        value = re.sub(r"""[][ '"]""", "", match[2] or "")
        return flag(match[1]) + ("" if match[2] in (None, "True") else f" {value or repr('')}")

    value = r"""\[[^]]*\]|'[^']*'|"[^"]*"|\w+"""
    return re.sub(rf"(?<= )({'|'.join(names)})=({value})?", respelled, f" {message}").removeprefix(" ")


def _add_options(parser: argparse.ArgumentParser, title: str, options: dict[str, Option]) -> None:
    group = parser.add_argument_group(title)
    for name, option in options.items():
        if option.metavar is None:
            group.add_argument(flag(name), action="store_true", help=option.help)
        else:
            group.add_argument(flag(name), metavar=option.metavar, type=option.read, help=option.help)


def _add_output(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("output")
    group.add_argument("-o", "--output", metavar="FILE", help="write here, and not to the screen")
    group.add_argument("--format", choices=FORMATS.values(), help="default: as the output's extension says, or text")
    group.add_argument("--no-cache", action="store_true", help="do not keep compiled code for later runs")
