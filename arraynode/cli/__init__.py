"""The `arraynode` command. Only click is imported until a command runs, so that help is quick."""

import sys

from copilot.first_process import exit_on_sigterm
from copilot.utf8_mode import restart_if_ascii


def main() -> None:
    """Run the command line, and turn whatever a user can mend into one line and an exit code."""
    exit_on_sigterm()
    restart_if_ascii()
    import click

    from arraynode.cli.commands import arraynode
    from arraynode.cli.exits import Exit
    from arraynode.report.streams import describe, say

    try:
        code = arraynode.main(prog_name="arraynode", standalone_mode=False)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        code = Exit.BAD_INPUT
    except (click.Abort, KeyboardInterrupt):
        code = Exit.INTERRUPTED
    except click.ClickException as error:
        say(f"arraynode: {error.format_message()}")
        code = Exit.BAD_INPUT
    except (ValueError, OSError) as error:
        from copilot.storage import is_full_or_failing

        say(f"arraynode: {describe(error)}")
        code = Exit.FAILED if is_full_or_failing(error) else Exit.BAD_INPUT
    sys.exit(code)
