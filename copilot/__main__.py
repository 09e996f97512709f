from copilot.cli import main

main(prog_name="arraynode-copilot")
