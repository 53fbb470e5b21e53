"""The README's chart."""

from bench.contest import Result
from mlp_torch.explain.figures import picture
from mlp_torch.explain.plots import COLOURS


def save_chart(path: str, results: dict[str, dict[str, Result]], machine: str) -> None:
    """A panel for each workload, with a bar for each contender's steps per second."""
    with picture(path, columns=len(results), size=3.6) as axes:
        names = list(dict.fromkeys(name for each in results.values() for name in each))
        for ax, (title, each) in zip(axes, results.items(), strict=True):
            speeds = [1e6 / each[name].microseconds if name in each else 0 for name in names]
            labels = [name.replace("fit", "mlp_torch") for name in names]
            bars = ax.barh(labels, speeds, color=[COLOURS[0] if name.startswith("fit") else "0.7" for name in names])
            ax.bar_label(bars, [f"{speed:,.{0 if speed > 20 else 1}f}" if speed else "" for speed in speeds], padding=2)
            ax.set(xticks=[], xlim=(0, 1.25 * max(speeds)), ylim=(len(names) - 0.5, -0.5))
            ax.set_title(title, fontsize=10)
            ax.tick_params(left=False, labelleft=ax is axes[0])
            ax.spines[["top", "right", "bottom"]].set_visible(False)
        axes[0].figure.suptitle(f"Training steps per second: {machine}", fontsize=11)
