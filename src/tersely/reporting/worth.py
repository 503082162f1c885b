"""What a model is worth, in the lines that the terminal and the report both show."""

from collections.abc import Iterator

from tersely.evaluation.verdict.worth import Worth
from tersely.progress import duration


def describe_worth(worth: Worth) -> Iterator[tuple[str, str]]:
    """Yield a label and a text for each figure that is known."""
    price, requests = worth.price_per_mtok, worth.requests_per_day

    def amount(tokens: float) -> str:
        return f"{tokens:,.0f} tokens" + (f", or {_money(tokens * price / 1e6)}" if price else "")

    for index, name in enumerate(("Median response", "95th percentile")):
        text = f"{worth.lengths_before[index]:,} → {worth.lengths_after[index]:,} tokens"
        if worth.seconds_before and worth.seconds_after:
            text += f", in {worth.seconds_before[index]:.2f} → {worth.seconds_after[index]:.2f} s"
        yield name, text
    change = "Saved" if worth.tokens_saved >= 0 else "Added"
    yield f"{change} in 1,000 requests", amount(1000 * abs(worth.tokens_saved))
    if requests:
        yield (
            f"{change} in a day",
            f"{amount(requests * abs(worth.tokens_saved))}, at {requests:,.0f} requests",
        )
    if worth.training_tokens:
        yield (
            "Cost of the run",
            f"{amount(worth.training_tokens)}; {duration(worth.training_seconds or 0)} of training",
        )
    if payback := worth.payback_requests:
        yield (
            "Paid back after",
            f"{payback:,} requests" + (f", or {_days(payback / requests)}" if requests else ""),
        )


def _money(amount: float) -> str:
    return f"${amount:,.2f}" if amount >= 0.1 else f"${amount:.2g}" if amount >= 1e-4 else "under $0.0001"


def _days(days: float) -> str:
    return (
        f"{days:,.1f} days" if days >= 1 else f"{24 * days:.2g} hours" if days >= 1 / 24 else "under an hour"
    )
