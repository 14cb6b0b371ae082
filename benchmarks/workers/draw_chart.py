"""`draw_chart.py FOLDER` reads its speed.md and writes its speed.svg."""

import re
import sys
from pathlib import Path

from matplotlib import pyplot

COLOURS = {
    "llama.cpp": "#0072b2",
    "transformers": "#e69f00",
    "LitGPT": "#009e73",
    "OpenVINO": "#cc79a7",
    "vLLM": "#d55e00",
}

folder = Path(sys.argv[1])
table = re.findall(r"(?:^\|.*\n)+", (folder / "speed.md").read_text(), re.MULTILINE)[0]
cpu = table.split("|")[1].split(",")[0].strip()  # the heading of the first column opens with it
rows = [[cell.strip() for cell in line.split("|")[1:]] for line in table.splitlines()[2:]]
# A peer's setting may follow its name, and a ratio's range may follow it.
rows = [(case, peer.split()[0], ratio.split()[0]) for case, _, peer, _, ratio, *_ in rows]
rows = [(case, peer, float(ratio.strip("*"))) for case, peer, ratio in rows if peer in COLOURS]

pyplot.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "litgen", "font.size": 9}
figure, axes = pyplot.subplots(figsize=(7.5, 0.23 * len(rows) + 0.8), layout="constrained")
for peer, colour in COLOURS.items():
    places = [index for index, row in enumerate(rows) if row[1] == peer]
    if not places:
        continue
    bars = axes.barh(places, [rows[index][2] for index in places], color=colour, label=peer)
    axes.bar_label(bars, fmt="%.2f", padding=3)
axes.set_yticks(range(len(rows)), [case for case, *_ in rows])
axes.set(xlabel=f"litgen's speed over the peer's, on a {cpu}", ylim=(len(rows) - 0.4, -0.6))
axes.margins(x=0.08)
axes.axvline(1, color="black", linewidth=0.8)
axes.spines[["top", "right"]].set_visible(False)
axes.legend(frameon=False, loc="center right")
figure.savefig(folder / "speed.svg", metadata={"Date": None})
