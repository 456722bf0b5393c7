"""Ways for a fake to misbehave. Each returns a hook for its `on_write` or `on_read`."""

import copy
import re
import time

from fakes.base import Answer

MARKER = re.compile("veda[0-9a-f]{40}")


def honestly(behave):
    return behave()


def forgetting(fake, answer=None):
    """Keeps nothing, and answers as if it had, or else with `answer`."""

    def hook(behave):
        before = copy.deepcopy(fake.things)
        honest = behave()
        fake.things = before
        return answer or honest

    return hook


def twice(behave):
    behave()
    return behave()


def hanging_up(inner=honestly):
    def hook(behave):
        inner(behave)

    return hook


def altering(fake, alter):
    """Answers as asked, but keeps something else."""

    def hook(behave):
        answer = behave()
        alter(next(reversed(fake.things.values())))
        return answer

    return hook


def erase_markers(thing):
    for name, value in thing.items():
        if isinstance(value, dict):
            erase_markers(value)
        elif isinstance(value, str):
            thing[name] = MARKER.sub("", value)


def failing(fake, status, message="unavailable"):
    return lambda behave: fake.error(status, message)


def throttling(fake, seconds, status=429):
    """Refuses for `seconds` after the first request. Asking too early starts the wait again."""
    until = None

    def hook(behave):
        nonlocal until
        if until is not None and time.monotonic() >= until:
            return behave()
        until = time.monotonic() + seconds
        return Answer(
            fake.error(status, "rateLimitExceeded").body, status, {"Retry-After": seconds}
        )

    return hook
