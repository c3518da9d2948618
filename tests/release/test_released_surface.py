"""Programs, specs and command lines that were written against a release keep working."""

import re

import pytest
from release import surface
from release.replay import RELEASED

RECORD = "record them with tests/release/record.py"


def released(name):
    return set((RELEASED / name).read_text().splitlines())


@pytest.fixture(scope="module")
def facts():
    return surface.facts()


def test_every_released_name_option_flag_and_code_is_unchanged(facts):
    assert sorted(released("surface.txt") - facts) == []


def test_nothing_is_public_without_being_recorded(facts):
    assert sorted(facts - released("surface.txt")) == [], RECORD


@pytest.mark.slow
def test_the_trainers_take_their_released_arguments():
    assert set(surface.names(surface.TRAINERS)) == released("trainers.txt")


def test_every_diagnostic_code_is_in_the_manual():
    used = re.findall(r'\b(?:fault|warn|Diagnostic)\(\s*"([a-z-]+)",', surface.source_text())
    assert len(set(used)) > 30
    assert sorted(set(used) - surface.codes()) == []
