"""Draw the first table of tutorials/speed.md as the chart beside it: `python -m benchmarks.chart`."""

import subprocess
from pathlib import Path

from benchmarks.peers import WORKERS, python_of

subprocess.run([python_of("chart"), WORKERS / "draw_chart.py", Path(__file__).parents[1] / "tutorials"], check=True)
