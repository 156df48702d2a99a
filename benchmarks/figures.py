"""Turns the race's JSON into the tables of docs/performance.md and the chart of the README.

python -m benchmarks.figures docs/speed.svg gpu.json cpu.json
"""

import argparse
import json
from pathlib import Path
from typing import Any

Row = dict[str, Any]
LABELS = {"eager": "eager", "compile": "torch.compile", "liger": "Liger-Kernel"}
LABELS |= {"fused": "fused attention", "flex": "FlexAttention", "tgrad": "tgrad"}
COLOURS = {"compile": "#9aa5b1", "liger": "#e0a458", "tgrad": "#2563eb"}


def seconds(row: Row, who: str, figure: str) -> float | None:
    return row["results"].get(who, {}).get(figure)


def table(race: dict[str, Any], dtype: str) -> str:
    rows = [row for row in race["rows"] if row["dtype"] == dtype]
    on_gpu = race["options"]["device"] != "cpu"
    figure = "device" if on_gpu else "step"
    who = [name for name in LABELS if any(name in row["results"] for row in rows)]
    extra = [("step", name, 1e3) for name in ("eager", "compile", "tgrad") if on_gpu]
    extra += [("first", name, 1) for name in ("compile", "tgrad") if dtype == "float32"]
    header = ["workload", *(LABELS[name] for name in who), "speed-up", "of copy"]
    lines = [[*header, *(f"{kind}: {LABELS[name]}" for kind, name, _ in extra)]]
    lines.append(["---", *["---:"] * (len(lines[0]) - 1)])
    for row in rows:
        times = [seconds(row, name, figure) for name in who]
        best, own = min(filter(None, times[:2])), times[-1]
        share = row["least_bytes"] / race["copy_bandwidth"] / own
        cells = [
            f"{t * 1e3:.3g}" if t else "fails" * (name in row["results"]) for name, t in zip(who, times, strict=True)
        ]
        others = [(seconds(row, name, kind), unit) for kind, name, unit in extra]
        cells += [f"{best / own:.2f}x", f"{share:.0%}" if share > 0.05 else ""]
        lines.append([row["workload"], *cells, *(f"{t * unit:.2g}" if t else "" for t, unit in others)])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def chart(races: list[dict[str, Any]], path: Path) -> None:
    from matplotlib import rcParams
    from matplotlib.figure import Figure

    rcParams["svg.fonttype"] = "none"
    canvas = Figure(figsize=(5 * len(races), 5), layout="constrained")
    for race, axes in zip(races, canvas.subplots(1, len(races), sharey=True, squeeze=False)[0], strict=True):
        on_gpu = race["options"]["device"] != "cpu"
        figure = "device" if on_gpu else "step"
        rows = [row for row in race["rows"] if row["dtype"] == "float32" and row["group"] == "fused"][::-1]
        for place, (who, colour) in enumerate(COLOURS.items()):
            timed = [(at, row) for at, row in enumerate(rows) if seconds(row, who, figure)]
            ratios = [seconds(row, "eager", figure) / seconds(row, who, figure) for _, row in timed]
            if timed:
                axes.barh([at + 0.27 * (1 - place) for at, _ in timed], ratios, 0.27, color=colour, label=LABELS[who])
        axes.set(yticks=range(len(rows)), yticklabels=[row["workload"] for row in rows], xscale="log", xlim=(0.5, None))
        axes.set_xticks([1, 2, 5, 10, 20], ["1x", "2x", "5x", "10x", "20x"])
        axes.set(xlabel=f"speed-up over eager, {'device time' if on_gpu else 'whole step'}, float32")
        axes.set_title(race["hardware"].split(";")[0])
        axes.axvline(1, color="black", linewidth=0.6)
        axes.minorticks_off()
        axes.legend(loc="upper right", frameon=False)
    canvas.savefig(path, metadata={"Date": None, "Creator": None} if path.suffix == ".svg" else None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("chart", type=Path)
    parser.add_argument("races", type=Path, nargs="+")
    options = parser.parse_args()
    races = [json.loads(path.read_text()) for path in options.races]
    chart(races, options.chart)
    for race in races:
        for dtype in race["options"]["dtype"]:
            print(f"{race['hardware']}, {dtype}\n\n{table(race, dtype)}\n")


if __name__ == "__main__":
    main()
