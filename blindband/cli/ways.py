"""The ways to close a band, and the price of each."""

from collections.abc import Sequence
from functools import partial

from ..core import plan
from ..core.layers import Causal, Full, Window
from ..core.limits import MAX_SCATTERED
from ..core.stacks import Attending, with_windows
from ..describe import stack_text
from .display import table
from .question import Question
from .report import Report, note

Bill = dict[str, int | None]
Way = tuple[str, Bill | None]  # its name in the table, and its price if it works


def bill(attending: Attending, n: int, depth: int | None = None) -> Bill:
    """The price of the stack, cycled to that many layers."""
    scores, _ = plan.price(attending.scoring, n, depth)
    _, cached = plan.price(attending.caching, n, depth)
    peak = plan.cached_peak(attending.caching, n, depth)
    return {"scores": scores, "cached": cached, "cached_peak": peak}


def search_depth(report: Report, stack: Sequence[Causal], i: int) -> tuple[int | None, bool]:
    """The closing depth, and whether the search came to an answer."""
    report.progress.step = "searching for the closing depth"
    try:
        return plan.closing_depth(stack, i), True
    except plan.Unsettled:
        note("the closing depth is unknown: these chunk sizes took the search past its limit")
        return None, False


def compare_ways(report: Report, q: Question, stack: list[Causal], width: int) -> None:
    """Each way to close a band of that width, and its price."""
    own = q.attending.first(len(stack))
    depth, settled = search_depth(report, stack, q.i)
    w = plan.closing_window(stack, q.i)
    stride = plan.closing_stride(stack, q.i) if width and q.n <= MAX_SCATTERED else None
    report.data.update(closing_depth=depth, closing_window=w, closing_stride=stride)

    ways: dict[str, Way] = {"none": ("as it is", bill(own, q.n))}
    if width:
        ways["depth"] = f"more depth: {'cannot work' if settled else 'unknown'}", None
        if depth:
            ways["depth"] = f"more depth: {depth:,} layers", bill(own, q.n, depth)
        ways["window"] = "a wider window: cannot work", None
        if w:
            narrows = any(isinstance(layer, Window) and layer.w > w for layer in stack)
            name = "one size for all windows" if narrows else "a wider window"
            resized = own.changed(partial(with_windows, w=w))
            ways["window"] = f"{name}: {w:,} keys", bill(resized, q.n)
        ways["stride"] = _by_a_stride(stack, own, stride, q.n)
        ways["full"] = "one full layer, added", bill(own.changed(lambda x: [*x, Full()]), q.n)
        ways["ssm"] = "one SSM layer, added", bill(own, q.n)
    ways["all_full"] = "full in every layer", bill(own.all_full(), q.n)
    report.data["ways"] = {key: price for key, (_, price) in ways.items()}

    report.say("", *_price_table(ways, width))
    if width:
        report.say("", "Depth, a stride and an SSM give a path, which may be very faint.")
    elif depth:
        layer = f"Layer {depth} of {len(stack)}, {stack_text([stack[depth - 1]])},"
        report.say("", f"Nothing is blind. {layer} is the first to reach all of [0, {q.i}].")


def _by_a_stride(stack: list[Causal], own: Attending, stride: int | None, n: int) -> Way:
    k = plan.top_window(stack)
    if k is not None and stride:
        strided = own.changed(lambda x: plan.with_stride(x, k, stride))
        return f"a stride in layer {k + 1:,}: {stride:,}", bill(strided, n)
    is_untried = k is not None and n > MAX_SCATTERED
    return f"a stride: {'not tried past 4M' if is_untried else 'cannot work'}", None


def _price_table(ways: dict[str, Way], width: int) -> list[str]:
    rows: list[list[object]] = [["way", "blind", "attention scores", "keys cached, peak"]]
    for key, (name, price) in ways.items():
        if not price:
            rows.append([name, "-", "-", "-"])
            continue
        peak = "unknown" if price["cached_peak"] is None else price["cached_peak"]
        rows.append([name, width if key == "none" else 0, price["scores"], peak])
    if any(row[-1] == "unknown" for row in rows):
        note("the cache's peak is unknown: these chunk sizes took the search past its limit")
    return table(rows)
