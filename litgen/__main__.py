from litgen.cli.main import run

run()
