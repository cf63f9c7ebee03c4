"""Generates programs from seeds, interrupts and resumes them, and compares what happens with stock Lightning.

    pytest tests/generated                                   # Two dozen programs, and six that fail
    TESTS_PROGRAMS=1000 pytest tests/generated -n 3
    TESTS_FAILURES=200 pytest tests/generated/test_failures.py -n 3
    TESTS_FIRST_SEED=417 TESTS_PROGRAMS=1 pytest tests/generated

A program is a few kinds from the tables in `kinds/`, each of which changes a `Script`. To add a kind, add a function
or a class to a table; that changes which program a seed gives. Stock runs these modules too, so none of them may
import `lightning_safe` when it is loaded.
"""
