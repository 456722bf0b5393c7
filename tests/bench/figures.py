"""The conclusions that a row can draw from its medians, each with an optional target."""

from collections.abc import Callable

from results import Figure, Sample
from testbed import Testbed

# Takes the medians of the subject and of the baseline.
Conclusion = Callable[[Sample, Sample, Testbed], Figure]


def rate_ratio(at_least: float | None = None) -> Conclusion:
    def conclude(subject: Sample, baseline: Sample, _: Testbed) -> Figure:
        value = known(subject.calls_per_second) / known(baseline.calls_per_second)
        return floored("rate ratio", value, at_least)

    return conclude


def own(
    name: str, field: str, *, at_least: float | None = None, at_most: float | None = None
) -> Conclusion:
    """The subject's `field` as it is."""

    def conclude(subject: Sample, _baseline: Sample, _: Testbed) -> Figure:
        value = known(getattr(subject, field))
        return floored(name, value, at_least) if at_least else capped(name, value, at_most)

    return conclude


def added_p50(at_most: float | None = None, *, plus_fdatasync: bool = False) -> Conclusion:
    def conclude(subject: Sample, baseline: Sample, bed: Testbed) -> Figure:
        limit = at_most + bed.fdatasync_us if at_most and plus_fdatasync else at_most
        return capped("p50 added, µs", known(subject.p50_us) - known(baseline.p50_us), limit)

    return conclude


def ratio(
    name: str, field: str, *, to: str | None = None, at_most: float | None = None
) -> Conclusion:
    """The subject's `field` over the baseline's, or over the baseline's field `to`."""

    def conclude(subject: Sample, baseline: Sample, _: Testbed) -> Figure:
        value = known(getattr(subject, field)) / known(getattr(baseline, to or field))
        return capped(name, value, at_most)

    return conclude


def fdatasync(_subject: Sample, _baseline: Sample, bed: Testbed) -> Figure:
    return Figure("one fdatasync, µs", bed.fdatasync_us)


def memory(at_most: float | None = None) -> Conclusion:
    return own("peak memory, MiB", "peak_mib", at_most=at_most)


def ready(at_most: float) -> Conclusion:
    return own("ready after, ms", "ready_ms", at_most=at_most)


def capped(name: str, value: float, limit: float | None) -> Figure:
    if limit is None:
        return Figure(name, value)
    # What is added to a latency can come out as nothing, or less.
    margin = limit / max(value, limit / 1000)
    return Figure(name, value, f"at most {stated(limit)}", value <= limit, margin)


def floored(name: str, value: float, limit: float | None) -> Figure:
    if limit is None:
        return Figure(name, value)
    return Figure(name, value, f"at least {stated(limit)}", value >= limit, value / limit)


def stated(limit: float) -> str:
    return f"{limit:,.{2 if limit < 10 else 0}f}"


def known(value: float | None) -> float:
    assert value is not None, "the row's contestants do not measure this"
    return value
