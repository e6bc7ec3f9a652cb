"""A sample of the campaign."""

import pytest

from tests.campaign import runs

every_family = pytest.mark.parametrize("family", runs.FAMILIES)


@every_family
def test_the_reference_passes(family):
    runs.check_case(family, 0, 0, "cpu")


@pytest.mark.gpu
@every_family
def test_random_cases_repeats_and_threads(family, device):
    runs.check_threads(family, device, repeats=10, cases=2)
    runs.check_repeats(family, device, repeats=50, cases=2)
    for case in range(8):
        runs.check_case(family, case % 2, case, device)
