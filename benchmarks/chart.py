"""Draws the comparison's results."""


def draw(report, path):
    import matplotlib

    matplotlib.use("agg")
    from matplotlib import pyplot

    rows = [row for row in report["rows"] if row.get("peer_us")][::-1]
    figure, axes = pyplot.subplots(figsize=(8, 1.2 + 0.34 * len(rows)), layout="constrained")
    labels = [f"{row['model']}, batch {row['batch']}" for row in rows]
    bars = axes.barh(labels, [row["speedup"] for row in rows], color="#2a7ab0")
    texts = [f"{r['speedup']:.2f}x  ({r['glassrt_us']:.0f} vs {r['peer_us']:.0f} µs)" for r in rows]
    axes.bar_label(bars, texts, padding=4, fontsize=8)
    axes.axvline(1, color="#444444", linewidth=1)
    axes.set_xlim(0, 1.35 * max([1, *(row["speedup"] for row in rows)]))
    axes.set_xlabel("torch.compile's time over GlassRT's")
    axes.set_title(f"FP16, fixed shapes, CUDA graphs, {report['card']}", fontsize=10)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)
