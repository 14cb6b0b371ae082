import pytest

from litgen.cli.main import main


@pytest.fixture
def litgen(capsys):
    """Run a command line in this process, check its exit status, and return what it printed."""

    def run(*arguments, status=0):
        capsys.readouterr()
        found = main([str(argument) for argument in arguments])
        printed = capsys.readouterr()
        assert found == status, printed.err
        return printed

    return run
