import pytest

from threadledger.common.retry import Backoff, call_with_retries

NO_DELAY = Backoff(initial_seconds=0, max_seconds=0)


def test_backoff_doubles_up_to_maximum():
    backoff = Backoff(initial_seconds=0.5, max_seconds=3)
    assert [backoff.get_delay_seconds(count) for count in (0, 1, 2, 3, 4, 10**6)] == [0, 0.5, 1, 2, 3, 3]


def build_failing_function(*errors):
    pending_errors = list(errors)

    def fail_then_return():
        if pending_errors:
            raise pending_errors.pop(0)
        return "result"

    return fail_then_return


def is_os_error(error):
    return isinstance(error, OSError)


def test_retries_until_success():
    failure_counts = []
    result = call_with_retries(
        build_failing_function(OSError(), OSError()),
        is_retryable=is_os_error,
        backoff=NO_DELAY,
        before_retry=lambda _, count: failure_counts.append(count),
    )
    assert (result, failure_counts) == ("result", [1, 2])


@pytest.mark.parametrize("last_error", [ValueError("last"), OSError("last")], ids=["permanent", "attempt limit"])
def test_raises_final_error(last_error):
    function = build_failing_function(OSError("first"), last_error)
    max_attempts = 2 if is_os_error(last_error) else 10
    with pytest.raises(type(last_error), match="last"):
        call_with_retries(function, is_retryable=is_os_error, backoff=NO_DELAY, max_attempts=max_attempts)
