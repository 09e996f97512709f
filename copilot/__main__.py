import sys

from copilot.first_process import exit_on_sigterm
from copilot.utf8_mode import restart_if_ascii


def main() -> None:
    exit_on_sigterm()
    restart_if_ascii()
    if sys.argv[1:2] in (["run"], ["work"]):
        from copilot.job.guard import continue_under_guard

        continue_under_guard()
    from copilot import cli

    cli.main(prog_name="arraynode-copilot")


if __name__ == "__main__":
    main()
