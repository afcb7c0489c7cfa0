"""Takes a fitted specification to a record and back."""

from dataclasses import fields

from censjax.core.likelihood.model import Powers
from censjax.errors import OptionError
from censjax.inputs.censored.follow_up import FollowUp
from censjax.inputs.censored.row_limits import LimitCurve
from censjax.inputs.censored.specification import ModelOptions, Shapes, Specification
from censjax.inputs.formula.saved import encoder_record, require_plain, restored_encoder
from censjax.inputs.formula.scope import Scope
from censjax.inputs.formula.syntax import parse_formula, parse_offset, parse_right_side
from censjax.inputs.records import Record
from censjax.inputs.regressors import plain_codes

_SIDES = ("proxy", "censoring", "regressor_variance", "error_variance")
# An option that is not listed here may hold code, or change what a prediction means, and so is refused.
_OPTIONS = {"formula", "family", "missing", "missing_codes", "as_recorded", "hold_limits", "offset", "entry", *_SIDES}


def specification_record(specification: Specification) -> Record:
    stated = {field.name: (getattr(specification.options, field.name), field.default) for field in fields(ModelOptions)}
    options = {name: value for name, (value, default) in stated.items() if value is not default}
    options["missing_codes"] = plain_codes(options.get("missing_codes"))
    _require_plain_options(options)
    shapes = specification.shapes
    curves, basis = list(shapes.curves.values()), shapes.basis and shapes.basis.features
    return {
        "options": options,
        "encoder": encoder_record(specification.encoder),
        "shapes": shapes._asdict() | {"curves": curves, "basis": basis},
        "usual_limits": specification._usual_limits,
        "limit_curves": specification._limit_curves,
    } | ({"follow_up": specification.follow_up.record()} if specification.follow_up else {})


def restored_specification(record: Record) -> Specification:
    _require_plain_options(record["options"])
    specification, shapes = Specification(ModelOptions(**record["options"]), Scope()), record["shapes"]
    curves, basis = dict(zip(specification._uses, shapes["curves"], strict=True)), shapes["basis"]
    specification.encoder = restored_encoder(record["encoder"])
    specification._shapes = Shapes(**shapes | {"curves": curves, "basis": basis and Powers(basis)})
    specification._usual_limits = record["usual_limits"]
    specification._limit_curves = {key: curve and LimitCurve(*curve) for key, curve in record["limit_curves"].items()}
    if specification.family.is_time:
        specification.follow_up = FollowUp.restored(specification.family, *record["follow_up"])
        specification.family = specification.follow_up.family
    return specification


def _require_plain_options(options: Record) -> None:
    """Nothing here evaluates the text."""
    for name in options.keys() - _OPTIONS:
        raise OptionError(f"Its option {name} has no saved form.")
    written, offset = parse_formula(options["formula"]), options.get("offset")
    formulas = [written, written.less(offset)]
    sides = [term for name in _SIDES if name in options for term in parse_right_side(options[name], name)]
    sides += [] if offset is None else [parse_offset(offset)]
    require_plain([*formulas, *(own.absorbing(()) for own in formulas)], sides)
