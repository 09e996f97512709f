from copilot.first_process import exit_on_sigterm


def main() -> None:
    exit_on_sigterm()
    from copilot import cli

    cli.main(prog_name="arraynode-copilot")


if __name__ == "__main__":
    main()
