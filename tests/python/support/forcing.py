"""Runs many problems, in chosen configurations, with their kernels compiled side by side."""

import os
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

SHARES = 4  # Long tests are cut up, so that pytest-xdist can spread them.


def precompile(cases):
    """Compiles for (problem, configuration) pairs side by side: each takes most of a second.

    Returns the errors by configuration, earliest first, since a fault fails all later calls too.
    """
    jobs = {(p.kernel_key, name): p for p, name in cases}
    errors = {}

    def compile_one(key):
        p, name = jobs[key], key[1]
        try:
            p.compile(name)
            torch.cuda.synchronize()
        except RuntimeError as error:
            errors.setdefault(name, f"{name}: {p}: {error}")

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(pool.map(compile_one, jobs))
    return errors


def each_kind(names):
    """The first and last of each kind. Names of one kind differ only in numbers above 1."""
    kinds = {}
    for name in names:
        kinds.setdefault(re.sub(r"\d{2,}|[2-9]", "#", name), []).append(name)
    return list(dict.fromkeys(name for kind in kinds.values() for name in (kind[0], kind[-1])))


def share_of(share, shares=SHARES):
    """Never empty, though an architecture may have fewer configurations than there are shares."""
    return lambda names: names[share % len(names) :: shares]


def sample_of(index, step=29):
    """Both ends, and a few between them that differ with `index`."""
    return lambda names: dict.fromkeys([names[0], *names[index % step :: step], names[-1]])


def forced(problems, choose=list):
    names = [p.configurations() for p in problems]
    assert all(names)
    return [(p, name) for p, own in zip(problems, names, strict=True) for name in choose(own)]


def check_forced(cases):
    """Runs (problem, configuration) pairs, and reports every configuration that fails."""
    assert cases
    failures = precompile(cases)
    for p, name in cases:
        try:
            p.check(name)
        except AssertionError as error:
            failures.setdefault(name, str(error).splitlines()[0])
        except RuntimeError as error:
            failures.setdefault(name, f"{name}: {p}: {error}")
            if has_faulted():  # That spoils the context: nothing more can be learnt.
                break
    if failures:
        pytest.fail("\n".join(failures.values()), pytrace=False)


def has_faulted():
    try:
        torch.cuda.synchronize()
    except RuntimeError:
        return True
    return False


def check_all(problems):
    precompile((p, p.chosen_configuration()) for p in problems if p.x.is_cuda)
    for p in problems:
        p.check()
