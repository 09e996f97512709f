"""The quick run of the workers' simulation, and proof that it can fail."""

import logging

import pytest
from attrs import evolve

from arraynode.executors.pool.blame import Blame
from arraynode.executors.pool.crew import HiredWorker
from arraynode.executors.pool.mailbox import Mailbox
from arraynode.executors.pool.pool import MapPool
from copilot.formats.attempts import NO_ATTEMPTS
from copilot.worker.shift import Shift
from tests.simulation.schedules import checks_that_fail, run_on_workers


@pytest.fixture(autouse=True)
def quiet():
    logging.disable()
    yield
    logging.disable(logging.NOTSET)


@pytest.mark.parametrize("seeds", [range(80), pytest.param(range(80, 300), marks=pytest.mark.slow)], ids=str)
def test_the_promises_hold_under_seeded_schedules(seeds):
    assert set(map(run_on_workers, seeds)) == {"succeeded", "failed", "aborted"}


def test_the_pool_of_an_ended_generation_leaves_the_next_ones_workers_alone():
    assert run_on_workers(33550) in {"succeeded", "failed"}


def hand_on_what_was_only_asked_back(real):
    def order(pool, worker, add=NO_ATTEMPTS, keep=None, is_last=False):
        if keep is not None and worker.report:
            pool.ledger.give_back(worker.report.queued - worker.holds.first(keep))
        real(pool, worker, add, keep, is_last)

    return order


def forget_unconfirmed_orders(real):
    def hear(worker, report, number):
        return real(worker, evolve(report, confirms=worker.orders.number), number)

    return hear


def adopt_no_worker(real):
    def stored_orders(mailbox):
        return {}

    return stored_orders


def take_lost_workers_for_ended(real):
    def charge(blame, worker, job, **facts):
        return real(blame, worker, evolve(job, abandoned=False), **facts)

    return charge


def start_unannounced(real):
    return lambda shift, turn: True


def tell_no_worker_to_stop(real):
    return lambda pool: None


POISONED = {"troubles": ("poison",), "system_retries": 0, "starts": ("run",), "size": 12}
BUSY = {"size": 30, "lengths": (0.5, 1.5), "parallelism": 3}
SLOW = {"size": 6, "lengths": (0.5, 11)}


@pytest.mark.parametrize(
    ("owner", "name", "plant", "settings", "check"),
    [
        (MapPool, "_order", hand_on_what_was_only_asked_back, {}, "an item has one worker"),
        (HiredWorker, "hear", forget_unconfirmed_orders, BUSY, "an item has one worker"),
        (Mailbox, "stored_orders", adopt_no_worker, {}, "nothing is left"),
        (Blame, "charge", take_lost_workers_for_ended, SLOW, "an item has one worker"),
        (MapPool, "_stop_unwanted", tell_no_worker_to_stop, {"size": 3, "troubles": ()}, "the map finishes"),
        (Shift, "may_begin", start_unannounced, POISONED, "a failure has spent its budget"),
    ],
)
def test_a_planted_fault_is_caught(monkeypatch, owner, name, plant, settings, check):
    monkeypatch.setattr(owner, name, plant(getattr(owner, name)))
    assert check in checks_that_fail(run_on_workers, range(300), settings)
