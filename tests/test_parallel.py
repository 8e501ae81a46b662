import signal
import threading
import time
from functools import partial

import pytest

from oma_features.core.devices import using_threads
from oma_features.core.parallel import run_all


class Watched(list):
    """Counts how many of its items were taken."""

    taken = 0

    def __iter__(self):
        for self.taken, item in enumerate(super().__iter__(), 1):
            yield item


def test_results_keep_their_order_and_few_jobs_wait():
    items, done, lead = Watched(range(300)), [], []

    def job(item):
        time.sleep(0.02 * (item == 0))
        lead.append(items.taken - len(done))
        done.append(item)
        return -item

    with using_threads(3):
        assert run_all(job, items, "", False) == [-item for item in range(300)]
    assert max(lead) <= 6


def fail():
    raise ZeroDivisionError


def interrupt():
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)


@pytest.mark.parametrize(("stop", "error"), [(fail, ZeroDivisionError), (interrupt, KeyboardInterrupt)])
def test_an_error_or_ctrl_c_stops_the_rest(stop, error, request):
    # A shell starts its background jobs with Ctrl-C ignored.
    request.addfinalizer(
        partial(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.default_int_handler))
    )
    items = Watched(range(10_000))
    with using_threads(3), pytest.raises(error):
        run_all(lambda item: stop() if item == 10 else time.sleep(0.01), items, "", False)
    assert items.taken < 100
