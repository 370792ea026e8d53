"""doctor: the machine, and the kernels' self-check."""

from typing import Annotated

import typer

from anvil_mlx.options import ModelOptions, build
from anvil_mlx.store import catalog

from ..flags import AsJson, Flags, model_argument, takes_flags
from ..terminal import console, print_json, print_table, print_text


@takes_flags(ModelOptions)
def doctor(
    model: Annotated[str | None, model_argument("Check the kernels that this model uses.")] = None,
    as_json: AsJson = False,
    *,
    flags: Flags,
) -> None:
    """Check the kernels on this machine. The report is fit to paste into a bug."""
    from anvil_mlx.tools.diagnosis import diagnose

    entry = catalog.resolve(model, flags, may_download=False) if model else None
    options = entry.options if entry else build(ModelOptions, flags)
    with console().status("Checking the kernels"):
        report = diagnose(options, entry.files if entry else None)
    checks = report["checks"]
    if as_json:
        print_json(report)
    else:
        report["packages"] = ", ".join(map(" ".join, report["packages"].items()))
        print_table((), [(k.replace("_", " "), str(v)) for k, v in report.items() if k != "checks"])
        for check in checks:
            print_text(
                f"\n{'ok' if check['passed'] else 'FAILED'}: {check['kernels']} {check['variant']}"
            )
            print_text(f"    {check['detail']}")
    raise typer.Exit(0 if all(check["passed"] for check in checks) else 1)
