"""``creche import-openclaw``."""

import os
from pathlib import Path

from creche.cli.invocation import Cli
from creche.cli.terminal import say, warn
from creche.model.errors import InvalidInput


def import_openclaw(source: str, /, *, cli: Cli) -> int:
    """Bring in OpenClaw's tasks, flows and origins. Its files are left as they are.

    A row or column that cannot be taken is named, the rest are imported, and the exit code is 1.

    Args:
        source: OpenClaw's state directory, which is usually ~/.openclaw.
    """
    from creche.storage.openclaw import importer

    if not source.strip():
        raise InvalidInput("name OpenClaw's state directory, which is usually ~/.openclaw")
    report = importer.import_openclaw(
        Path(os.path.expanduser(source)), cli.state_dir, clock=cli.now
    )
    for refusal in report.refused:
        warn(f"Not imported: {refusal}")
    say(
        f"Imported into {cli.state_dir}: "
        f"tasks {report.tasks}, flows {report.flows}, already there {report.present}"
    )
    return 1 if report.refused else 0
