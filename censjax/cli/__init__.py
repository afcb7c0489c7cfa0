"""The `censjax` command. JAX and pandas are imported only once the arguments are known to be good."""

import sys
from collections.abc import Sequence

from censjax.cli import commands
from censjax.cli.arguments import build_parser, in_flags
from censjax.errors import CensjaxError


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return 0, or 1 for bad input. Bad usage exits with 2."""
    options = vars(build_parser().parse_args(arguments))

    try:
        commands.run(options)
    except CensjaxError as error:
        print("censjax:", *in_flags(str(error)).splitlines(), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
