"""The conclusions that a row can draw from its medians, each with an optional target."""

from collections.abc import Callable

from results import Figure, Sample
from testbed import Testbed

# Takes the medians of the subject and of the baseline.
Conclusion = Callable[[Sample, Sample, Testbed], Figure]


def rate_ratio(at_least: float | None = None) -> Conclusion:
    def conclude(subject: Sample, baseline: Sample, _: Testbed) -> Figure:
        ratio = known(subject.calls_per_second) / known(baseline.calls_per_second)
        if at_least is None:
            return Figure("rate ratio", ratio)
        return Figure("rate ratio", ratio, f"at least {at_least:.2f}", ratio >= at_least)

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
        if at_most is None:
            return Figure(name, value)
        return Figure(name, value, f"at most {at_most:.2f}", value <= at_most)

    return conclude


def fdatasync(_subject: Sample, _baseline: Sample, bed: Testbed) -> Figure:
    return Figure("one fdatasync, µs", bed.fdatasync_us)


def memory(at_most: float) -> Conclusion:
    return lambda subject, _, __: capped("peak memory, MiB", known(subject.peak_mib), at_most)


def ready(at_most: float) -> Conclusion:
    return lambda subject, _, __: capped("ready after, ms", known(subject.ready_ms), at_most)


def capped(name: str, value: float, limit: float | None) -> Figure:
    if limit is None:
        return Figure(name, value)
    return Figure(name, value, f"at most {limit:.0f}", value <= limit)


def known(value: float | None) -> float:
    assert value is not None, "the row's contestants do not measure this"
    return value
